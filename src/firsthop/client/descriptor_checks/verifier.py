"""Signature verification for A2A cards, credentials, catalogs and catalog entries."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import tee
from urllib.parse import urlsplit

from firsthop.client.descriptor_checks.results import Finding, VerificationResult
from firsthop.client.descriptor_checks.signer_keys import SignerKey, SignerKeyResolver
from firsthop.client.descriptor_checks.trust import Trust
from firsthop.core.errors import MalformedRequest, Problem, Reason, Stale, Unavailable, Unverifiable
from firsthop.core.formatting import format_time, format_truncated_repr
from firsthop.core.keys import decode_base64url
from firsthop.core.limits import Limits
from firsthop.core.subjects import Subject, parse_subject
from firsthop.descriptors import ai_catalog_signatures
from firsthop.descriptors.a2a import AgentCard
from firsthop.descriptors.a2a_payloads import Payload, iterate_payloads
from firsthop.descriptors.agentfacts import AgentFacts, Credential
from firsthop.descriptors.ai_catalog import AiCatalog, CatalogEntry
from firsthop.descriptors.ai_catalog_traversal import LocatedCatalogEntry, check_entry_digest
from firsthop.descriptors.json_documents import JsonObject, as_dict_list, get_string
from firsthop.descriptors.model import Descriptor
from firsthop.descriptors.signatures import Signature, check_algorithm, read_signature
from firsthop.net.http import Fetcher

_MAX_SIGNATURES = 16  # on one card or entry
_Attempt = Callable[[], Awaitable[Finding]]


class _NoTrustedKey(Problem):
    """No trusted key applies to the signature, so it was not verified."""


async def verify_descriptor(
    fetcher: Fetcher,
    descriptor: Descriptor,
    url: str,
    trust: Trust,
    limits: Limits,
    now: float,
    subject: Subject | None = None,
    located_entry: LocatedCatalogEntry | None = None,
) -> VerificationResult:
    """Verify `descriptor`, fetched from `url`, as a description of `subject`.

    `located_entry` is the catalog entry that referred to it, if any. Raises Unverifiable or Stale if a
    signature fails, and Unavailable if a required signature's key cannot be fetched.
    """
    verifier = DescriptorVerifier(fetcher, trust, limits, now, subject)
    if located_entry:
        await verifier.verify_catalog_path(located_entry, descriptor.body)
    await verifier.verify_content(descriptor, url)
    return verifier.get_result()


class DescriptorVerifier:
    """Accumulates verification findings for one or more documents."""

    def __init__(
        self, fetcher: Fetcher, trust: Trust, limits: Limits, now: float, subject: Subject | None = None
    ) -> None:
        self._trust, self._limits, self._now, self._subject = trust, limits, now, subject
        self._key_resolver = SignerKeyResolver(fetcher, trust, subject, limits)
        self._checked: list[Finding] = []
        self._asserted: list[Finding] = []
        self._endorsed = False
        self._fetch_error: Unavailable | None = None

    def get_result(self) -> VerificationResult:
        """Return the findings. Raises Unverifiable or Unavailable if `require_signature` is not met."""
        if self._trust.require_signature and not self._endorsed:
            findings = "; ".join(map(str, self._asserted + self._checked))
            raise self._fetch_error or Unverifiable(
                f"a trusted signature is required, and there is none ({findings})", reason=Reason.UNSIGNED
            )
        return VerificationResult(tuple(self._checked), tuple(self._asserted))

    async def verify_content(self, descriptor: Descriptor, url: str) -> None:
        """Verify the signatures of `descriptor`. Without one, record the host of `url` as its asserter."""
        if not (await self.verify_signatures(descriptor, url) or self._endorsed):
            self._asserted.append(
                Finding(f"content of the {descriptor.kind}", _get_host(url), "no verified signature")
            )

    async def verify_signatures(self, descriptor: Descriptor, url: str) -> bool:
        """Return True if a signature of `descriptor` verified. Raises Unverifiable or Stale if one fails."""
        host, checked_count = _get_host(url), len(self._checked)
        if isinstance(descriptor, AgentCard):
            card = descriptor.document
            items = as_dict_list(card.get("signatures"))
            # Each payload is serialized at most once, and only if the earlier ones did not verify.
            pairs = zip(items, tee(iterate_payloads(card), len(items)), strict=True)
            await self._verify_any(
                "card signature", host, (partial(self._verify_card_signature, *pair) for pair in pairs)
            )
        elif isinstance(descriptor, AgentFacts) and (credential := descriptor.credential):
            self._check_credential_subject(credential, descriptor.document)
            await self._verify_any("credential", host, [partial(self._verify_credential, credential)])
            self._check_validity_period("the credential", credential.not_before, credential.expires_at)
        elif isinstance(descriptor, AiCatalog):
            await self._verify_catalog(descriptor, host, covers_content=True)
        return len(self._checked) > checked_count

    async def verify_catalog_path(self, located_entry: LocatedCatalogEntry, body: bytes | None) -> None:
        """Verify each catalog above `located_entry`, then the entry. `body` is None for inline data."""
        covers_content = True
        ancestor: LocatedCatalogEntry | None = located_entry
        while ancestor:
            covers_content = covers_content and (
                ancestor.entry.url is None or ancestor.entry.digest is not None
            )
            await self._verify_catalog(
                ancestor.catalog, _get_host(ancestor.catalog_url), covers_content=covers_content
            )
            ancestor = ancestor.parent
        await self.verify_entry(located_entry, body)

    async def verify_entry(self, located_entry: LocatedCatalogEntry, body: bytes | None) -> None:
        """Verify the entry's digest and trust manifests. A linked entry without `body` is not endorsed."""
        entry, host = located_entry.entry, _get_host(located_entry.catalog_url)
        has_content, name = body is not None or entry.url is None, format_truncated_repr(entry.identifier)
        if has_content and entry.digest is not None:
            check_entry_digest(entry, body)
            self._checked.append(Finding(f"digest of {name}", host, "the content is what the catalog lists"))
        item = entry.document
        items = [*as_dict_list(item.get("trustManifests")), item.get("trustManifest")]
        attempts = [
            partial(self._verify_manifest, manifest, entry, has_content) for manifest in as_dict_list(items)
        ]
        await self._verify_any(f"trust manifest of {name}", host, attempts)

    async def _verify_any(self, label: str, host: str, attempts: Iterable[_Attempt]) -> None:
        """Accept any one valid signature, to allow key rotation. If none is valid, raise the first
        failure.
        """
        checked_count, verification_error = len(self._checked), None
        for count, attempt in enumerate(attempts):
            if count == _MAX_SIGNATURES:
                raise Unverifiable(f"{label}: there are more than {_MAX_SIGNATURES}", reason=Reason.TOO_MANY)
            try:
                self._checked.append(await attempt())
            except Problem as problem:
                self._asserted.append(Finding(label, host, f"not verified: {problem.detail}"))
                if isinstance(problem, Unavailable):
                    self._fetch_error = problem
                elif isinstance(problem, (Unverifiable, Stale)):
                    verification_error = verification_error or type(problem)(
                        f"{label}: {problem.detail}", reason=problem.reason
                    )
        if verification_error and len(self._checked) == checked_count:
            raise verification_error

    async def _verify_card_signature(self, item: JsonObject, candidates: Iterable[Payload]) -> Finding:
        signature = read_signature(get_string(item, "protected"), get_string(item, "signature"))
        keys = await self._key_resolver.find_card_keys(signature)
        payload, key = _verify_signature(
            signature, keys, candidates, f"its key {format_truncated_repr(signature.kid)}"
        )
        self._record_endorsement(is_trusted=key.is_trusted, is_subject=not key.is_trusted)
        return Finding("card signature", key.signer, f"covers {payload.form}", payload.uncovered)

    async def _verify_credential(self, credential: Credential) -> Finding:
        protected, claims, value = credential.token.split(".")
        signature = read_signature(protected, value)
        keys = await self._key_resolver.find_credential_keys(credential.issuer, signature)
        candidates = [Payload("all the facts", decode_base64url(claims))]
        _, key = _verify_signature(
            signature, keys, candidates, f"its issuer {format_truncated_repr(credential.issuer)}"
        )
        self._record_endorsement(is_trusted=True, is_subject=False)
        detail = f"covers all the facts, {_format_expiry(credential.expires_at)}"
        return Finding("credential", key.signer, detail, expires_at=credential.expires_at)

    async def _verify_catalog(self, catalog: AiCatalog, host: str, *, covers_content: bool) -> None:
        """`covers_content` is True if the catalog includes the artifact or its digest."""
        document = catalog.document

        async def verify_signature() -> Finding:
            endorsement = await self._verify_endorsement(
                document, ai_catalog_signatures.CATALOG_TYP, f"did:web:{host}", covers_content
            )
            detail = f"covers the whole catalog, {_format_expiry(endorsement.expires_at)}"
            return Finding("catalog signature", endorsement.signer, detail, expires_at=endorsement.expires_at)

        await self._verify_any(
            "catalog signature", host, [verify_signature] if "signature" in document else []
        )

    async def _verify_manifest(self, manifest: JsonObject, entry: CatalogEntry, has_content: bool) -> Finding:
        publisher = f"did:web:{entry.publisher}" if entry.identifier.startswith("urn:air:") else ""
        endorsement = await self._verify_endorsement(
            manifest, ai_catalog_signatures.MANIFEST_TYP, publisher, has_content, entry
        )
        role = "the publisher" if endorsement.signer == publisher else "a third party"
        scope = "this content" if has_content else "a digest"
        detail = f"{role} endorses {scope}, {_format_expiry(endorsement.expires_at)}"
        return Finding(
            f"trust manifest of {format_truncated_repr(entry.identifier)}",
            endorsement.signer,
            detail,
            expires_at=endorsement.expires_at,
        )

    async def _verify_endorsement(
        self,
        document: JsonObject,
        typ: str,
        expected_signer: str,
        covers_content: bool,
        entry: CatalogEntry | None = None,
    ) -> ai_catalog_signatures.Endorsement:
        """A signature by `expected_signer` is verified, but is not trusted. A manifest must match `entry`."""
        signature_members = document.get("signature")
        if (
            not isinstance(signature_members, dict)
            or signature_members.get("profile") != ai_catalog_signatures.PROFILE
        ):
            raise _NoTrustedKey(
                f"it is not signed under {ai_catalog_signatures.PROFILE}"
                if signature_members
                else "it is unsigned"
            )
        signer = get_string(signature_members, "signer")
        is_trusted, is_subject = (
            self._key_resolver.is_trusted_issuer(signer),
            self._key_resolver.is_subject_signer(signer),
        )
        if not (is_trusted or is_subject or signer == expected_signer):
            raise _NoTrustedKey(f"its signer {format_truncated_repr(signer)} is not trusted")
        if entry:
            ai_catalog_signatures.check_release(document, entry)
        endorsement = ai_catalog_signatures.read_endorsement(document, typ)
        ai_catalog_signatures.verify_endorsement(
            endorsement, await self._key_resolver.fetch_did_document(signer)
        )
        self._check_validity_period("the signature", endorsement.issued_at, endorsement.expires_at)
        self._record_endorsement(
            is_trusted=is_trusted and covers_content, is_subject=is_subject and covers_content
        )
        return endorsement

    def _record_endorsement(self, *, is_trusted: bool, is_subject: bool) -> None:
        self._endorsed |= is_trusted or (is_subject and not (self._trust.keys or self._trust.issuers))

    def _check_validity_period(self, label: str, not_before: float | None, expires_at: float | None) -> None:
        if expires_at is not None and self._now >= expires_at:
            raise Stale(f"{label} expired at {format_time(expires_at)}", reason=Reason.EXPIRED)
        if not_before is not None and self._now < not_before - self._limits.token_leeway:
            raise Stale(f"{label} is not valid until {format_time(not_before)}", reason=Reason.NOT_YET_VALID)

    def _check_credential_subject(self, credential: Credential, facts: JsonObject) -> None:
        """Reject a valid credential that was issued for a different subject."""
        if self._subject is None:
            return
        credential_subjects = set()
        # A value without ":" or "@" is a label, even if it parses as a domain.
        identifiers = [
            name
            for name in (get_string(facts, "id"), get_string(facts, "agent_name"))
            if ":" in name or "@" in name
        ]
        for name in (credential.subject, *identifiers):
            with suppress(MalformedRequest):
                claimed_subject = parse_subject(name)
                is_same_type = claimed_subject.type == self._subject.type or (
                    claimed_subject.bare and self._subject.type == "email"
                )
                if is_same_type and bool(claimed_subject.domain) == bool(self._subject.domain):
                    credential_subjects.add(claimed_subject.name)
        if credential_subjects and self._subject.name not in credential_subjects:
            raise Unverifiable(
                f"the credential is about {format_truncated_repr(min(credential_subjects))}, "
                f"not {self._subject}",
                reason=Reason.WRONG_SUBJECT,
            )


def _verify_signature(
    signature: Signature, keys: list[SignerKey], candidates: Iterable[Payload], signer: str
) -> tuple[Payload, SignerKey]:
    if not keys:
        raise _NoTrustedKey(f"{signer} is not trusted")
    check_algorithm(signature)
    for payload in candidates:
        for key in keys:
            if signature.verify_payload(payload.content, key.jwk):
                return payload, key
    raise Unverifiable(f"it does not verify under {keys[0].signer}", reason=Reason.BAD_SIGNATURE)


def _get_host(url: str) -> str:
    return urlsplit(url).hostname or "the file"


def _format_expiry(expires_at: float | None) -> str:
    return "with no expiry" if expires_at is None else f"until {format_time(expires_at)}"
