"""Checks of the catalogue's signature (sections 3.3 and 5), with a diagnosis of known signing mistakes."""

import base64
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import msgspec

from firsthop.client.conformance.catalogue import ParsedCatalogue
from firsthop.client.conformance.findings import PASS, CheckResult, check_condition
from firsthop.core.catalogue_signature import (
    NumberFormat,
    NumberFormatter,
    build_signed_string,
    compute_json_digest,
    format_deployed_number,
    format_literal_number,
    format_number_for_signing,
)
from firsthop.core.discovery import SIGNATURE_PROFILE, parse_optional_key
from firsthop.core.errors import Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import PublicKey
from firsthop.core.limits import MB

PROFILE_CHECKS = ("algorithm", "encodings", "signature", "numbers", "strict-signature")
_MAX_DIAGNOSIS_BYTES = 8 * MB
_TO_STANDARD_ALPHABET = str.maketrans("-_", "+/")
_SERIALIZATION_MISTAKES: dict[str, dict[str, Any]] = {
    "the digests have no space after , and : (5.3, rule 2)": {"separators": (",", ":")},
    "the digests escape non-ASCII characters (5.3, rule 3)": {"ensure_ascii": True},
    "the digests leave members unsorted (5.3, rule 1)": {"sort_keys": False},
}
_NUMBER_FORMAT_RESULTS: dict[tuple[bool, bool], CheckResult] = {
    # Keyed by whether the signature verifies with the deployed number format, and with ours.
    (True, True): PASS,
    (True, False): (
        "warning",
        "1.0 is digested as 1.0, as deployed hubs do; a reader that follows rule 4 will refuse it",
    ),
    (False, True): (
        "warning",
        "1.0 is digested as 1 but 0.00001 as 1e-05, which deployed hubs and `firsthop verify` refuse; "
        "write each number as it is digested",
    ),
}


def check_signature(catalogue: ParsedCatalogue, discovery: dict[str, Any]) -> dict[str, CheckResult]:
    """Check the signature of `catalogue` against the key and profile in `discovery`."""
    signature, profile = (
        catalogue.head.get("signature"),
        discovery.get("signature_profile", SIGNATURE_PROFILE),
    )
    if not (
        isinstance(signature, dict)
        and all(type(signature.get(name)) is str for name in ("algorithm", "value"))
    ):
        return {"signature-object": check_condition(False, signature)}
    results = {"signature-object": PASS}
    if profile != SIGNATURE_PROFILE:
        return results | dict.fromkeys(PROFILE_CHECKS, ("not-applicable", "the index has another profile"))
    advertised_key = discovery.get("signer_public_key")
    results["algorithm"] = check_condition(signature["algorithm"] == "ed25519", signature["algorithm"])
    results["encodings"] = _check_encodings(advertised_key, signature)
    key, value = parse_optional_key(advertised_key), _decode_base64(signature["value"])
    if key and len(value) == 64:
        results["strict-signature"] = _check_strictness(key, value)
        if results["strict-signature"] == PASS:
            results |= _check_signature_value(catalogue, key, value)
    return results


def _decode_base64(text: object) -> bytes:
    """Accept either alphabet, with or without padding. Return b"" if `text` is not base64."""
    try:
        return base64.b64decode(f"{text}==".translate(_TO_STANDARD_ALPHABET))
    except ValueError:
        return b""


def _check_encodings(advertised_key: object, signature: dict[str, Any]) -> CheckResult:
    for name, text, size in (
        ("signer_public_key", advertised_key, 32),
        ("signature.public_key", signature.get("public_key", advertised_key), 32),
        ("signature.value", signature["value"], 64),
    ):
        raw = _decode_base64(text)
        if len(raw) != size or base64.b64encode(raw).decode() != text:
            return "fail", f"{name} is {format_truncated_repr(text)}, and not {size} bytes in that form"
    return PASS


def _check_strictness(key: PublicKey, value: bytes) -> CheckResult:
    try:
        key.verify(b"", value)  # the strictness checks do not depend on the message
    except Unverifiable as problem:
        if problem.reason != Reason.BAD_SIGNATURE:
            return "fail", problem.detail
    return PASS


def _is_valid_signature(key: PublicKey, message: bytes, value: bytes) -> bool:
    try:
        key.verify(message, value)
    except Unverifiable:
        return False
    return True


def _check_signature_value(
    catalogue: ParsedCatalogue, key: PublicKey, value: bytes
) -> dict[str, CheckResult]:
    for name, expected_type in (("capabilities_count", int), ("by_hub", dict)):
        if type(member := catalogue.head.get(name, expected_type())) is not expected_type:
            return {
                "signature": (
                    "fail",
                    f"{name} is {format_truncated_repr(member)}, which the string has no form for",
                )
            }
    literal = _build_canonical_string(catalogue, format_literal_number)
    if _is_valid_signature(key, literal, value):
        return {"signature": PASS, "numbers": PASS}
    deployed, expected = (
        _build_canonical_string(catalogue, format_deployed_number),
        _build_canonical_string(catalogue, format_number_for_signing),
    )
    valid_formats = _is_valid_signature(key, deployed, value), _is_valid_signature(key, expected, value)
    if any(valid_formats):
        return {"signature": PASS, "numbers": _NUMBER_FORMAT_RESULTS[valid_formats]}
    named_key = parse_optional_key(catalogue.head["signature"].get("public_key"))
    if named_key and named_key != key:
        return {
            "signature": ("fail", f"the signature names the key {named_key.base64}, not the advertised one")
        }
    causes = (
        cause
        for cause, message in _iterate_mistaken_strings(catalogue, expected)
        if _is_valid_signature(key, message, value)
    )
    return {"signature": ("fail", next(causes, f"it does not verify over {expected.decode():.400}"))}


def _build_string_from_digests(head: dict[str, Any], entries: str, by_hub: str) -> bytes:
    count, generated_at = head.get("capabilities_count", 0), head.get("generated_at", "")
    return build_signed_string(count, generated_at, head.get("protocol_version", "v1"), entries, by_hub)


def _build_canonical_string(catalogue: ParsedCatalogue, number_format: NumberFormat) -> bytes:
    by_hub = msgspec.json.encode(catalogue.head.get("by_hub", {}))
    return _build_string_from_digests(
        catalogue.head,
        catalogue.get_entries_digest(number_format),
        compute_json_digest(by_hub, catalogue.limits.json_depth, NumberFormatter(number_format)),
    )


def _iterate_mistaken_strings(catalogue: ParsedCatalogue, expected: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield (description, signed string) for each known implementation mistake."""
    yield "the signed string lacks by_hub_hash", expected.rpartition(b"|by_hub_hash:")[0]
    yield "the signed string lacks both digests", expected.rpartition(b"|tools_hash:")[0]
    if sum(map(len, catalogue.elements)) <= _MAX_DIAGNOSIS_BYTES:
        values = (
            [msgspec.json.decode(entry) for entry in catalogue.elements],
            catalogue.head.get("by_hub", {}),
        )
        for cause, dump_options in _SERIALIZATION_MISTAKES.items():
            options: dict[str, Any] = {"sort_keys": True, "ensure_ascii": False} | dump_options
            digests = (hashlib.sha256(json.dumps(value, **options).encode()).hexdigest() for value in values)
            yield cause, _build_string_from_digests(catalogue.head, *digests)
