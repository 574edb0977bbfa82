"""Identifies and validates the descriptor in a file or at a URL. No agent or linked entry is requested."""

import time
from contextlib import suppress
from pathlib import Path

import msgspec

from firsthop.client.descriptor_checks import DescriptorVerifier, Trust, VerificationResult
from firsthop.client.descriptor_fetch import fetch_document
from firsthop.core.errors import MalformedRequest, Problem
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.descriptors.ai_catalog import AiCatalog
from firsthop.descriptors.ai_catalog_traversal import LocatedCatalogEntry, walk_catalog
from firsthop.descriptors.json_documents import JsonObject
from firsthop.descriptors.model import Descriptor
from firsthop.descriptors.read import parse_descriptor, read_descriptor
from firsthop.net.http import Fetcher


class Inspection(msgspec.Struct, frozen=True):
    """The summary, warnings and signature findings for one document."""

    summary: JsonObject
    """The result of `Descriptor.to_summary`."""
    warnings: tuple[str, ...] = ()
    verification: VerificationResult = VerificationResult()

    def to_document(self) -> JsonObject:
        """Return the JSON document that `inspect --json` prints."""
        return self.summary | {"warnings": self.warnings} | msgspec.structs.asdict(self.verification)


class _IndexDocument(msgspec.Struct):
    """The members that identify a discovery document or a catalogue. Entries are not decoded."""

    name: str = ""
    protocol_versions: list[str] | None = None
    generated_at: str | None = None
    signature: msgspec.Raw = msgspec.Raw()


async def inspect_location(
    fetcher: Fetcher, location: str | Path, trust: Trust, limits: Limits = DEFAULT_LIMITS
) -> Inspection:
    """Inspect a user-supplied `location`. Raises a Problem if it is no descriptor or fails verification."""
    url, warnings = "", []
    if isinstance(location, Path):
        with location.open("rb") as file:
            body = file.read(limits.peer_catalogue_bytes)
    else:
        response = await fetch_document(fetcher, url := location, limits.peer_catalogue_bytes, location)
        body, content_type = response.body, response.headers.get("Content-Type", "")
        if not any(marker in content_type.lower() for marker in ("json", "jwt", "jose")):
            warnings.append(f"it is served as {format_truncated_repr(content_type)}, not as JSON")
    try:
        descriptor = read_descriptor(body, limits)
    except Problem as problem:
        if summary := _summarize_index_document(body):
            return Inspection(summary)
        raise type(problem)(f"{location} is no descriptor: {problem.detail}", reason=problem.reason) from None
    verifier = DescriptorVerifier(fetcher, trust, limits, time.time())
    try:
        await verifier.verify_content(descriptor, url)
        verifier.get_result()  # before the entries: a signature on one of them does not sign the catalog
        if isinstance(descriptor, AiCatalog):
            warnings += await _inspect_entries(descriptor, url, verifier, limits)
    except Problem as problem:
        problem.members |= {"kind": descriptor.kind, "name": descriptor.name}
        raise
    return Inspection(descriptor.to_summary(), (*descriptor.warnings, *warnings), verifier.get_result())


async def _inspect_entries(
    catalog: AiCatalog, url: str, verifier: DescriptorVerifier, limits: Limits
) -> list[str]:
    warnings: list[str] = []
    try:
        async for level in walk_catalog(catalog, url, None, limits):
            for located_entry in level:
                await verifier.verify_entry(located_entry, None)
                if inline := _parse_inline_descriptor(located_entry, warnings, limits):
                    await verifier.verify_signatures(inline, url)
    except MalformedRequest as problem:
        warnings.append(problem.detail)
    return list(dict.fromkeys(warnings))


def _parse_inline_descriptor(
    located_entry: LocatedCatalogEntry, warnings: list[str], limits: Limits
) -> Descriptor | None:
    entry = located_entry.entry
    if entry.url or not entry.kind:
        return None
    name = format_truncated_repr(entry.identifier)
    try:
        descriptor = parse_descriptor(entry.data, limits)
    except MalformedRequest as problem:
        warnings.append(f"in {name}: {problem.detail}")
        return None
    if descriptor.kind != entry.kind:
        warnings.append(f"in {name}: it is listed as {entry.kind}, but is {descriptor.kind}")
    warnings += [f"in {name}: {warning}" for warning in descriptor.warnings]
    return descriptor


def _summarize_index_document(body: bytes) -> JsonObject | None:
    with suppress(ValueError, RecursionError):
        document = msgspec.json.decode(body, type=_IndexDocument)
        if document.name and document.protocol_versions is not None:
            advice = "Not checked here. Use `firsthop verify INDEX_URL`, or `firsthop check INDEX_URL`."
            return {"kind": "discovery-document", "name": document.name, "advice": advice}
        if document.generated_at and document.signature:
            advice = "Not checked here. Use `firsthop verify FILE --key BASE64`, or give it the index."
            return {"kind": "signed-catalogue", "name": f"of {document.generated_at}", "advice": advice}
    return None
