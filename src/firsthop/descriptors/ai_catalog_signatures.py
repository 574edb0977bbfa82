"""AI Catalog signatures under the profile did-web-v1, on a trust manifest or on a whole catalog."""

import msgspec

from firsthop.core.errors import MalformedRequest, Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr, parse_time
from firsthop.core.subjects import parse_subject
from firsthop.descriptors.ai_catalog import CatalogEntry
from firsthop.descriptors.did import DidDocument
from firsthop.descriptors.json_documents import JsonObject, as_dict, canonicalize_json, get_string
from firsthop.descriptors.signatures import Signature, read_signature

PROFILE = "did-web-v1"
MANIFEST_TYP, CATALOG_TYP = "ai-catalog-trust-manifest+jws", "ai-catalog+jws"
_FORBIDDEN_HEADERS = {"jku", "jwk", "x5u", "x5c", "b64"}


class Endorsement(msgspec.Struct, frozen=True):
    """A well-formed signature on a trust manifest or catalog, not yet verified."""

    signer: str
    signature: Signature
    payload: bytes
    issued_at: float
    expires_at: float | None


def _create_profile_error(violation: str) -> Unverifiable:
    return Unverifiable(f"the signature breaks {PROFILE}: {violation}", reason=Reason.BAD_SIGNATURE)


def read_endorsement(document: JsonObject, typ: str) -> Endorsement:
    """Parse the signature of the manifest or catalog `document`, whose JWS type must be `typ`.

    Raises Unverifiable if the signature violates the profile.
    """
    signature_members = dict(document["signature"])
    protected, _, value = str(signature_members.pop("jws", "")).partition("..")
    signature, signer = read_signature(protected, value), get_string(signature_members, "signer")
    try:
        expected_signer = f"did:web:{parse_subject(signer, 'did').domain}"
        issued_at = parse_time(get_string(signature_members, "issuedAt"), "issuedAt")
        expires_at = (
            parse_time(get_string(signature_members, "expiresAt"), "expiresAt")
            if "expiresAt" in signature_members
            else None
        )
    except MalformedRequest as problem:
        raise _create_profile_error(problem.detail) from None
    if signer != expected_signer:
        raise _create_profile_error(
            f"the signer {format_truncated_repr(signer)} is not a did:web in lower case, with no port or path"
        )
    if (signature.header.get("alg"), signature.header.get("typ")) != ("ES256", typ):
        raise _create_profile_error(f"its header must have the alg ES256 and the typ {typ}")
    if forbidden := _FORBIDDEN_HEADERS & signature.header.keys():
        raise _create_profile_error(f"its header has {min(forbidden)}")
    if not signature.kid.startswith(signer + "#") or signature.kid == signer + "#":
        raise _create_profile_error(
            f"its kid {format_truncated_repr(signature.kid)} is not a key of {signer}"
        )
    if expires_at is not None and expires_at <= issued_at:
        raise _create_profile_error("its expiresAt is not later than its issuedAt")
    signed = {name: item for name, item in document.items() if name != "additionalSignatures"}
    return Endorsement(
        signer, signature, canonicalize_json(signed | {"signature": signature_members}), issued_at, expires_at
    )


def verify_endorsement(endorsement: Endorsement, signer: DidDocument) -> None:
    """Raise Unverifiable unless `endorsement` verifies under an assertion key of `signer`."""
    kid = endorsement.signature.kid
    methods = [method for method in signer.get_verification_methods("assertionMethod") if method["id"] == kid]
    if len(methods) != 1 or methods[0].get("controller") != endorsement.signer:
        raise Unverifiable(
            f"{endorsement.signer} does not list {format_truncated_repr(kid)} "
            "as one key of its own under assertionMethod",
            reason=Reason.UNKNOWN_KEY,
        )
    jwk = as_dict(methods[0].get("publicKeyJwk"))
    if "d" in jwk:
        raise _create_profile_error(f"the private half of {format_truncated_repr(kid)} is published")
    if not endorsement.signature.verify_payload(endorsement.payload, jwk):
        raise Unverifiable(
            f"the signature does not verify under {format_truncated_repr(kid)}", reason=Reason.BAD_SIGNATURE
        )


def check_release(manifest: JsonObject, entry: CatalogEntry) -> None:
    """Raise Unverifiable unless the subject of the signed `manifest` matches `entry`."""
    if manifest.get("contributor") != manifest["signature"].get("signer"):
        raise _create_profile_error("the manifest's contributor is not its signer")
    subject, item = as_dict(manifest.get("subject")), entry.document
    for name in ("identifier", "type", "digest", "version"):
        signed_value, entry_value = subject.get(name), item.get(name)
        if signed_value != entry_value or (entry_value is None and name != "version"):
            raise Unverifiable(
                f"the trust manifest is for the {name} {format_truncated_repr(signed_value)}, "
                f"and the entry has {format_truncated_repr(entry_value)}",
                reason=Reason.WRONG_SUBJECT,
            )
