"""Evidence for did:key and did:web subjects."""

import json
from contextlib import suppress

from firsthop.core.errors import MalformedRequest, Unavailable, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import PublicKey, decode_base64url, parse_did_key
from firsthop.core.limits import Limits
from firsthop.core.subjects import parse_subject
from firsthop.descriptors.did import DidDocument, get_document_url, get_public_jwk
from firsthop.descriptors.read import read_descriptor
from firsthop.evidence.http_proofs import (
    create_unreadable_proof_error,
    fetch_proof_document,
    format_truncated_list,
)
from firsthop.evidence.model import Claim, Grant, Proof, ProofStep
from firsthop.net.http import Fetcher

DID_WEB_PROOF_TYPE = "did-web"


class DidKeyEvidence:
    """Authorizes the key that a did:key encodes, so the statement's signature is sufficient proof."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    async def check_claim(self, claim: Claim, now: float) -> Proof:
        """Return a proof for the key in `claim.anchor`. Raise MalformedRequest unless it is Ed25519."""
        owner = parse_did_key(claim.anchor.name).did
        return Proof(
            type="did-key",
            grants=(Grant(owner),),
            lifetime=self._limits.key_lifetime,
            finding=f"Only the key {owner} is authorized for this DID, but the signing key is {claim.key}.",
        )

    def list_steps(self, claim: Claim, current: Proof | None = None) -> list[ProofStep]:
        """Return an empty list, because no other key can be authorized for a did:key."""
        return []


class DidWebEvidence:
    """Authorizes the Ed25519 keys that a did:web's DID document lists under assertionMethod."""

    def __init__(self, fetcher: Fetcher, limits: Limits) -> None:
        self._fetcher, self._limits = fetcher, limits

    async def check_claim(self, claim: Claim, now: float) -> Proof:
        """Fetch the DID document of `claim.anchor`. Raise Unavailable if it is unreachable or invalid."""
        url = get_document_url(claim.anchor.name)

        def format_finding(result: str) -> str:
            return f"DID document at {url}: {result}. Expected the key {claim.key} under assertionMethod."

        try:
            body = await fetch_proof_document(self._fetcher, self._limits, url)
            keys = self._parse_assertion_keys(body, claim.anchor.name) if isinstance(body, bytes) else []
        except Unavailable as error:
            raise type(error)(format_finding(error.detail), reason=error.reason) from None
        except (MalformedRequest, Unverifiable) as error:
            raise create_unreadable_proof_error(format_finding(error.detail), error) from None
        key_list = format_truncated_list(keys) or "no Ed25519 key"
        description = body if isinstance(body, str) else f"{key_list} under assertionMethod"
        return Proof(
            type=DID_WEB_PROOF_TYPE,
            grants=tuple(map(Grant, keys)),
            lifetime=self._limits.proof_lifetime,
            evidence_url=url,
            finding=format_finding(f"found {description}"),
        )

    def list_steps(self, claim: Claim, current: Proof | None = None) -> list[ProofStep]:
        """Return a step with a DID document that lists `claim.key` and the keys in `current`."""
        did = claim.anchor.name
        keys = dict.fromkeys([*(grant.key for grant in (current.grants if current else ())), claim.key])
        methods = [
            {"id": f"{did}#{value}", "type": "Multikey", "controller": did, "publicKeyMultibase": value}
            for value in (key.removeprefix("did:key:") for key in keys)
        ]
        document = {
            "@context": ["https://www.w3.org/ns/did/v1", "https://w3id.org/security/multikey/v1"],
            "id": did,
            "verificationMethod": methods,
            "assertionMethod": [method["id"] for method in methods],
        }
        summary = "Serve this DID document, or add its key to verificationMethod and assertionMethod in yours"
        return [ProofStep("did-document", get_document_url(did), json.dumps(document), summary)]

    def _parse_assertion_keys(self, body: bytes, did: str) -> list[str]:
        """Return did:keys. Raise MalformedRequest or Unverifiable if `body` is not the document of `did`."""
        document = read_descriptor(body, self._limits)
        if not isinstance(document, DidDocument):
            raise MalformedRequest(f"it is not a DID document, but {document.format}")
        if parse_subject(document.name).name != did:
            raise MalformedRequest(f"its id is {format_truncated_repr(document.name)}, not {did}")
        keys = []
        for method in document.get_verification_methods("assertionMethod"):
            match get_public_jwk(method):
                case {"kty": "OKP", "crv": "Ed25519", "x": str(encoded_key)}:
                    with suppress(ValueError, MalformedRequest):
                        keys.append(PublicKey(decode_base64url(encoded_key)).did)
        return list(dict.fromkeys(keys))
