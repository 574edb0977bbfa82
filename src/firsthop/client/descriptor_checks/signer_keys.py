"""Resolves a signer's public keys, starting from the caller's `Trust` or from the subject."""

from collections.abc import Callable

import msgspec

from firsthop.client.descriptor_checks.trust import Trust
from firsthop.core.errors import MalformedRequest, Reason, Unavailable, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import parse_did_key
from firsthop.core.limits import Limits
from firsthop.core.subjects import Subject
from firsthop.core.urls import normalize_url
from firsthop.descriptors.did import DidDocument, create_ed25519_jwk, get_document_url, get_public_jwk
from firsthop.descriptors.json_documents import JsonObject, as_dict, as_dict_list, decode_json, get_string
from firsthop.descriptors.read import read_descriptor
from firsthop.descriptors.signatures import Signature
from firsthop.net.http import Fetcher

_MAX_CANDIDATE_KEYS = 4  # from a fetched document, for one signature


class SignerKey(msgspec.Struct, frozen=True):
    """A candidate verification key, and the name of its signer."""

    jwk: JsonObject
    signer: str
    is_trusted: bool
    """True if the caller trusts the key, and False if it belongs to the subject."""


class SignerKeyResolver:
    """Resolves keys for one verification, and fetches each key document once."""

    def __init__(self, fetcher: Fetcher, trust: Trust, subject: Subject | None, limits: Limits) -> None:
        self._fetcher, self._trust, self._limits = fetcher, trust, limits
        self._fetched: dict[str, bytes | Unavailable] = {}
        self._subject_signers: set[str] = set()
        if subject and subject.type == "did":
            self._subject_signers = {subject.name}
        elif subject and subject.anchor.type == "domain":
            self._subject_signers = {f"did:web:{subject.domain}", f"https://{subject.domain}"}

    def is_trusted_issuer(self, signer: str) -> bool:
        """Return True if `signer` is one of the caller's trusted issuers."""
        return signer.rstrip("/") in self._trust.issuers

    def is_subject_signer(self, signer: str) -> bool:
        """Return True if `signer` is the subject's DID or domain."""
        return signer in self._subject_signers

    async def find_card_keys(self, signature: Signature) -> list[SignerKey]:
        """Return the keys that may verify a card's `signature`, or [] if none is trusted."""
        return (
            self._select_trusted_keys(signature, by_name=True)
            or await self._find_header_keys(signature, self.is_trusted_issuer)
            or self._select_trusted_keys(signature, by_name=False)
            or await self._find_header_keys(signature, self.is_subject_signer)
        )

    async def find_credential_keys(self, issuer: str, signature: Signature) -> list[SignerKey]:
        """Return the keys that may verify a credential. The subject's own keys do not qualify."""
        if trusted_keys := self._select_trusted_keys(signature, by_name=True):
            return trusted_keys
        if not self.is_trusted_issuer(issuer):
            return self._select_trusted_keys(signature, by_name=False)
        if issuer.startswith("did:"):
            return await self._find_did_keys(issuer, signature)
        return await self._find_jwks_keys(issuer.rstrip("/") + "/.well-known/jwks.json", issuer, signature)

    async def fetch_did_document(self, did: str) -> DidDocument:
        """Fetch the document of `did`. Raises Unavailable, or Unverifiable if its `id` differs."""
        url = get_document_url(did)
        try:
            document = read_descriptor(await self._fetch_key_document(url), self._limits)
        except MalformedRequest as problem:
            raise Unavailable(f"{url} is no DID document: {problem.detail}", reason=problem.reason) from None
        if not isinstance(document, DidDocument) or document.name != did:
            raise Unverifiable(f"{url} is not the DID document of {did}", reason=Reason.WRONG_SUBJECT)
        return document

    def _select_trusted_keys(self, signature: Signature, *, by_name: bool) -> list[SignerKey]:
        """Select trusted keys by `kid`, or else by algorithm. A key without `kid` matches any signature."""
        return [
            SignerKey(
                jwk,
                f"the trusted key {format_truncated_repr(get_string(jwk, 'kid', 'x', 'n'), 48)}",
                is_trusted=True,
            )
            for jwk in self._trust.keys
            if (jwk.get("kid") == signature.kid if by_name else signature.is_compatible_key(jwk))
            and (by_name or not (signature.kid and "kid" in jwk))
        ]

    async def _find_header_keys(
        self, signature: Signature, is_allowed_signer: Callable[[str], bool]
    ) -> list[SignerKey]:
        """Return the keys that `kid` or `jku` refers to, if `is_allowed_signer` accepts their owner."""
        did = signature.kid.partition("#")[0]
        if did.startswith("did:") and is_allowed_signer(did):
            return await self._find_did_keys(did, signature)
        try:
            jwks_url = normalize_url(get_string(signature.header, "jku"))
        except MalformedRequest:
            return []
        site_origin = "/".join(jwks_url.split("/")[:3])
        signer = next(filter(is_allowed_signer, (jwks_url, site_origin)), None)
        return await self._find_jwks_keys(jwks_url, signer, signature) if signer else []

    async def _find_did_keys(self, did: str, signature: Signature) -> list[SignerKey]:
        if not did.startswith("did:web:"):
            return self._create_signer_keys([create_ed25519_jwk(parse_did_key(did).raw)], did, signature)
        kid = signature.kid if signature.kid.startswith("did:") else f"{did}#{signature.kid.lstrip('#')}"
        methods = (await self.fetch_did_document(did)).get_verification_methods("assertionMethod")
        matching_keys = [
            get_public_jwk(method) for method in methods if not signature.kid or method["id"] == kid
        ]
        return self._create_signer_keys([jwk for jwk in matching_keys if jwk], did, signature)

    async def _find_jwks_keys(self, url: str, signer: str, signature: Signature) -> list[SignerKey]:
        try:
            keys = as_dict(decode_json(await self._fetch_key_document(url), self._limits)[0]).get("keys")
        except MalformedRequest as problem:
            raise Unavailable(f"{url} is no JWK set: {problem.detail}", reason=problem.reason) from None
        matching_keys = [
            jwk for jwk in as_dict_list(keys) if not signature.kid or jwk.get("kid") == signature.kid
        ]
        return self._create_signer_keys(matching_keys, signer, signature)

    def _create_signer_keys(
        self, jwks: list[JsonObject], signer: str, signature: Signature
    ) -> list[SignerKey]:
        if not jwks:
            raise Unverifiable(
                f"{signer} has no signing key {format_truncated_repr(signature.kid)}",
                reason=Reason.UNKNOWN_KEY,
            )
        return [SignerKey(jwk, signer, self.is_trusted_issuer(signer)) for jwk in jwks[:_MAX_CANDIDATE_KEYS]]

    async def _fetch_key_document(self, url: str) -> bytes:
        if url not in self._fetched:
            if len(self._fetched) >= self._limits.catalog_fetches:
                raise Unavailable(f"there are over {len(self._fetched)} signers", reason=Reason.TOO_MANY)
            try:
                response = await self._fetcher.request(url, max_bytes=self._limits.proof_bytes)
                status_error = Unavailable(f"{url} answered {response.status}", reason=Reason.NO_KEYS)
                self._fetched[url] = response.body if response.status == 200 else status_error
            except Unavailable as problem:
                self._fetched[url] = problem
        if isinstance(fetched := self._fetched[url], Unavailable):
            raise fetched
        return fetched
