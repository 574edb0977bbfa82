"""Evidence for a domain: TXT records at _firsthop.<domain> or, if there are none, a proof file over HTTPS."""

import asyncio
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from firsthop.core.errors import MalformedRequest, Reason, Unavailable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import parse_did_key
from firsthop.core.limits import Limits
from firsthop.core.statements import NonNegativeInteger
from firsthop.core.subjects import get_registered_domain
from firsthop.core.urls import normalize_index_url
from firsthop.evidence.http_proofs import (
    create_unreadable_proof_error,
    fetch_proof_document,
    format_truncated_list,
)
from firsthop.evidence.model import Claim, Grant, Proof, ProofStep
from firsthop.net.dns import DnsAnswer
from firsthop.net.http import Fetcher

FILE_PROOF_TYPE = "https-domain-challenge"
TXT_PROOF_TYPE = "dns-txt-challenge"
TXT_VERSION_TAG = "v=firsthop1"

_FILE_MEMBER = "firsthop"
_PASTED_QUOTES = re.compile(r"""\\?["“”]\s*\\?["“”]|\\?["“”]|^\s*'|'\s*$|\\(?=[; ])""")
_TXT_ENTRY_START = re.compile(rf"{TXT_VERSION_TAG}(?!\d)", re.IGNORECASE)
# In a zone file, unquoted fields become separate strings, which are concatenated with no separator.
_TXT_FIELD_SEPARATOR = re.compile(r"[;,]?\s+|[;,]$|[;,]?(?=key=|index=|lowest-sequence=)", re.IGNORECASE)
_TXT_FIELD_NAMES = {"key": "key", "index": "index", "lowest-sequence": "lowestSequence"}


class _ProofEntry(msgspec.Struct, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    key: str
    index: str
    lowest_sequence: NonNegativeInteger = 0
    comment: str = ""


class ParsedProof(NamedTuple):
    """The valid entries of a proof, and one error message for each invalid entry."""

    grants: tuple[Grant, ...]
    errors: tuple[str, ...]


class DomainEvidence:
    """Authorizes the keys that a domain's TXT records or proof file list."""

    def __init__(self, fetcher: Fetcher, limits: Limits) -> None:
        self._fetcher, self._limits = fetcher, limits

    async def check_claim(self, claim: Claim, now: float) -> Proof:
        """Fetch the proof of `claim.anchor`. Raise Unavailable if it is unreachable or cannot be parsed."""
        name = get_txt_name(claim.anchor.name)
        expected = f"Expected {format_txt_record(Grant(claim.key, claim.index))!r}."
        try:
            answer = await self._fetcher.dns.query_current_txt(name)
        except Unavailable as error:
            # Do not fall back to the file: an attacker who controls the web host could cause this failure.
            failure = f"Could not query TXT at {name}: {error.detail}. Try again."
            raise Unavailable(f"{failure} {expected}", reason=Reason.DNS, findings=[failure]) from None
        parsed_proof = parse_txt_records(answer.records)
        if parsed_proof is None:
            txt_finding = f"TXT at {name}: found {_describe_unrelated_answer(answer)}."
            return await self._check_file(claim, txt_finding, expected)
        findings = [
            f"TXT at {name}: found {_describe_proof(parsed_proof, claim)}.",
            "While a TXT proof exists, the file is not read.",
        ]
        finding = f" {expected} ".join(findings)
        return self._build_proof(TXT_PROOF_TYPE, f"dns:{name}?type=TXT", parsed_proof, finding, findings)

    def list_steps(self, claim: Claim, current: Proof | None = None) -> list[ProofStep]:
        """Return the file and TXT steps that add `claim.key` to `current`; only TXT if `current` is TXT."""
        domain, grants = claim.anchor.name, list(current.grants if current else ())
        if not (current and current.find_grant(claim.key, claim.index)):
            grants.append(Grant(claim.key, claim.index))
        txt_summary, file_summary = "Add this TXT record", "Serve this file"
        if len(grants) > 1:
            txt_summary = "Add these TXT records, one per line, omitting any key that you have lost"
            file_summary += ", omitting any key that you have lost"
        records = "\n".join(map(format_txt_record, grants))
        txt_step = ProofStep("dns-txt", get_txt_name(domain), records, txt_summary)
        if current and current.type == TXT_PROOF_TYPE:
            return [txt_step]
        return [
            ProofStep("file", get_proof_file_url(domain), format_proof_file(grants), file_summary),
            txt_step,
        ]

    async def _check_file(self, claim: Claim, txt_finding: str, txt_expectation: str) -> Proof:
        domain = claim.anchor.name
        url, www_url = get_proof_file_url(domain), get_proof_file_url(f"www.{domain}")

        async def build_findings(result: str) -> tuple[str, list[str]]:
            expected = format_proof_file([Grant(claim.key, claim.index)])
            lines = [*await self._describe_misplaced_records(domain), f"File at {url}: {result}."]
            text = "\n".join([f"{txt_finding} {txt_expectation}", *lines])
            return f"{text} Expected {expected}", [txt_finding, *lines]

        try:
            body = await fetch_proof_document(self._fetcher, self._limits, url, redirect_url=www_url)
            parsed_proof = parse_proof_file(body) if isinstance(body, bytes) else ParsedProof((), ())
        except Unavailable as error:
            finding, findings = await build_findings(error.detail)
            raise type(error)(finding, reason=error.reason, findings=findings) from None
        except MalformedRequest as error:
            finding, findings = await build_findings(f"found {error.detail}")
            raise create_unreadable_proof_error(finding, error, findings) from None
        result = f"found {body if isinstance(body, str) else _describe_proof(parsed_proof, claim)}"
        if any((grant.key, grant.index) == (claim.key, claim.index) for grant in parsed_proof.grants):
            finding = f"File at {url}: {result}."
            return self._build_proof(FILE_PROOF_TYPE, url, parsed_proof, finding, [finding])
        return self._build_proof(FILE_PROOF_TYPE, url, parsed_proof, *await build_findings(result))

    def _build_proof(
        self, proof_type: str, url: str, parsed_proof: ParsedProof, finding: str, findings: list[str]
    ) -> Proof:
        if parsed_proof.errors and not parsed_proof.grants:
            # No entry parsed. A Proof with no grants would invalidate the stored grants because of a typo.
            raise Unavailable(finding, reason=Reason.UNREADABLE_PROOF, findings=findings)
        return Proof(
            type=proof_type,
            grants=parsed_proof.grants,
            lifetime=self._limits.proof_lifetime,
            evidence_url=url,
            finding=finding,
            findings=tuple(findings),
        )

    async def _describe_misplaced_records(self, domain: str) -> list[str]:
        """Query commonly mistaken names, such as the expected name with the zone appended twice."""
        expected_name = get_txt_name(domain)
        mistaken_names = [
            f"{expected_name}.{get_registered_domain(domain)}",
            domain,
            expected_name.removeprefix("_"),
            get_txt_name(f"www.{domain}"),
        ]
        queries = map(self._fetcher.dns.query_txt, mistaken_names)
        answers = await asyncio.gather(*queries, return_exceptions=True)
        for name, answer in zip(mistaken_names, answers, strict=True):
            records = answer.records if isinstance(answer, DnsAnswer) else ()
            if matches := [format_truncated_repr(text, 200) for text in records if parse_txt_records([text])]:
                return [
                    f"There is a record at the wrong name, {name}: {format_truncated_list(matches)}. "
                    f"Move it to {expected_name}."
                ]
        return []


def _describe_unrelated_answer(answer: DnsAnswer[str]) -> str:
    if answer.records:
        records = format_truncated_list([format_truncated_repr(text, 200) for text in answer.records])
        return f"only {records}, with no {TXT_VERSION_TAG} at the start"
    return "no TXT record" if answer.exists else "no such name (NXDOMAIN)"


def _describe_proof(parsed_proof: ParsedProof, claim: Claim) -> str:
    def describe_grant(grant: Grant) -> str:
        index_url = format_truncated_repr(grant.index)
        if grant.key != claim.key:
            return f"another key, {grant.key}, for {index_url}"
        return f"this key for {'this' if grant.index == claim.index else 'another'} index, {index_url}"

    descriptions = [*parsed_proof.errors, *map(describe_grant, parsed_proof.grants)]
    return format_truncated_list(descriptions) or "a proof that lists no key"


def get_txt_name(domain: str) -> str:
    """Return the DNS name of the TXT proof for `domain`."""
    return f"_firsthop.{domain}"


def get_proof_file_url(domain: str) -> str:
    """Return the URL of the proof file for `domain`."""
    return f"https://{domain}/.well-known/proof.json"


def format_txt_record(grant: Grant) -> str:
    """Format `grant` as the text of a TXT record."""
    sequence_field = f" lowest-sequence={grant.lowest_sequence}" if grant.lowest_sequence else ""
    return f"{TXT_VERSION_TAG} key={grant.key} index={grant.index}{sequence_field}"


def format_proof_file(grants: Iterable[Grant], indent: int | None = None) -> str:
    """Format `grants` as a proof file. `indent` is passed to `json.dumps`."""
    entries = [_ProofEntry(grant.key, str(grant.index), grant.lowest_sequence) for grant in grants]
    return json.dumps({_FILE_MEMBER: msgspec.to_builtins(entries)}, indent=indent)


def parse_txt_records(records: Iterable[str]) -> ParsedProof | None:
    """Parse the `records` that start with the version tag, or return None if there are none.

    Other records are ignored, because a DNS wildcard can return unrelated records for any name.
    """
    split_records = [_TXT_ENTRY_START.split(_PASTED_QUOTES.sub("", record).strip()) for record in records]
    entries = [entry for prefix, *record_entries in split_records if not prefix for entry in record_entries]
    if not entries:
        return None
    return _parse_entries([entry for entry in entries if entry.strip(" ;")], _parse_txt_fields)


def parse_proof_file(body: bytes) -> ParsedProof:
    """Parse `body`. Raise MalformedRequest, describing the actual content, if it is not a proof file."""
    try:
        document = json.loads(body, object_pairs_hook=_build_unique_dict)
    except (ValueError, RecursionError) as error:
        raise _create_invalid_json_error(body, error) from None
    entries = document.get(_FILE_MEMBER) if isinstance(document, dict) else None
    if not isinstance(entries, list):
        raise MalformedRequest(f'JSON with no list named "{_FILE_MEMBER}"')
    return _parse_entries(entries, lambda entry: entry)


def _create_invalid_json_error(body: bytes, error: Exception) -> MalformedRequest:
    text = body.decode("utf-8-sig", errors="replace").lstrip()
    if not text:
        return MalformedRequest("an empty file")
    if text.startswith("<"):
        return MalformedRequest("an HTML page", reason=Reason.HTML)
    if text.startswith("{\\rtf"):
        return MalformedRequest("rich text (RTF) instead of plain text")
    return MalformedRequest(f"text that is not valid JSON ({error})")


def _build_unique_dict(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f"{format_truncated_repr(name)} is given twice")
        members[name] = value
    return members


def _parse_txt_fields(text: str) -> dict[str, Any]:
    fields = [field.partition("=") for field in _TXT_FIELD_SEPARATOR.split(text.strip()) if field]
    return _build_unique_dict(
        [(_TXT_FIELD_NAMES.get(name.lower(), name), value) for name, _, value in fields]
    )


def _parse_entries[Raw](raw_entries: Iterable[Raw], parse_members: Callable[[Raw], object]) -> ParsedProof:
    grants, errors = [], []
    for raw_entry in raw_entries:
        try:
            entry = msgspec.convert(parse_members(raw_entry), _ProofEntry, strict=False)
            key = parse_did_key(entry.key.strip()).did
            grants.append(Grant(key, normalize_index_url(entry.index), entry.lowest_sequence))
        except (ValueError, MalformedRequest) as error:
            errors.append(
                f"{format_truncated_repr(raw_entry, 200)}, which cannot be read: {str(error)[:200]}"
            )
    return ParsedProof(tuple(grants), tuple(errors))
