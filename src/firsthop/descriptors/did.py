"""Parser for DID documents, and the did:web URL mapping."""

from firsthop.core.base58 import decode_base58
from firsthop.core.errors import MalformedRequest
from firsthop.core.keys import encode_base64url, parse_did_key
from firsthop.descriptors import media_types
from firsthop.descriptors.json_documents import JsonObject, as_dict, as_dict_list, encode_json, get_string
from firsthop.descriptors.model import Descriptor


class DidDocument(Descriptor, frozen=True, kw_only=True):
    """A parsed DID document. `name` is its unverified `id`."""

    media_type = media_types.DID_DOCUMENT

    def get_verification_methods(self, relationship: str) -> list[JsonObject]:
        """Return the methods listed under `relationship`, such as assertionMethod, with absolute ids."""
        document = self.document
        references = document.get(relationship)
        if not isinstance(references, list):
            return []
        referenced_ids = {self._resolve_reference(item) for item in references if isinstance(item, str)}
        declared = as_dict_list(document.get("verificationMethod"))
        methods = as_dict_list(references) + [
            method
            for method in declared
            if self._resolve_reference(get_string(method, "id")) in referenced_ids
        ]
        return [method | {"id": self._resolve_reference(get_string(method, "id"))} for method in methods]

    def _resolve_reference(self, reference: str) -> str:
        return self.name + reference if reference.startswith("#") else reference


def get_document_url(did: str) -> str:
    """Return the document URL for `did`, a did:web that `parse_subject` accepts."""
    authority, *path = did.removeprefix("did:web:").split(":")
    return f"https://{authority.replace('%3A', ':')}/{'/'.join(path) or '.well-known'}/did.json"


def get_public_jwk(method: JsonObject) -> JsonObject | None:
    """Return `publicKeyJwk`, or an Ed25519 `publicKeyMultibase` or `publicKeyBase58` as a JWK, or None."""
    if jwk := as_dict(method.get("publicKeyJwk")):
        return jwk
    try:
        if multibase := get_string(method, "publicKeyMultibase"):
            return create_ed25519_jwk(parse_did_key("did:key:" + multibase).raw)
        encoded = get_string(method, "publicKeyBase58")
        if get_string(method, "type").startswith("Ed25519") and len(encoded) <= 44:
            raw = decode_base58(encoded)
            return create_ed25519_jwk(raw) if len(raw) == 32 else None
    except MalformedRequest, ValueError:
        pass
    return None


def create_ed25519_jwk(raw: bytes) -> JsonObject:
    """Return the JWK for the 32-byte public key `raw`."""
    return {"kty": "OKP", "crv": "Ed25519", "x": encode_base64url(raw)}


def is_did_document(document: JsonObject) -> bool:
    """Return True if `document` is a DID document."""
    has_context = "www.w3.org/ns/did" in str(document.get("@context"))
    has_keys = any(name in document for name in ("verificationMethod", "authentication", "assertionMethod"))
    return get_string(document, "id").startswith("did:") and (has_context or has_keys or len(document) == 1)


def read_did_document(document: JsonObject) -> DidDocument:
    """Parse a DID document, with a warning if it has no verification method."""
    has_keys = any(
        as_dict_list(document.get(name))
        for name in ("verificationMethod", "authentication", "assertionMethod")
    )
    return DidDocument(
        format="DID document",
        name=document["id"],
        warnings=() if has_keys else ("it holds no key, so nothing can be verified against it",),
        json=encode_json(document),
    )
