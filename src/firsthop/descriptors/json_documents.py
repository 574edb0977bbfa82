"""Decoding, member access and digests for third-party JSON documents."""

import codecs
import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec
import rfc8785

from firsthop.core import strict_json
from firsthop.core.errors import MalformedRequest, Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits

JsonObject = dict[str, Any]


class JsonBacked(msgspec.Struct, frozen=True, kw_only=True):
    """Stores its JSON as bytes, so that a cached instance is immutable and can be shared."""

    json: bytes

    @property
    def document(self) -> JsonObject:
        """A new copy of the document as published, including unknown members."""
        document: JsonObject = msgspec.json.decode(self.json)
        return document


encode_json = msgspec.json.Encoder().encode


def decode_json(body: bytes, limits: Limits, *, signed: bool = False) -> tuple[Any, list[str]]:
    """Return the decoded `body` and a warning for each tolerated defect.

    Raises MalformedRequest if `body` is not JSON, and Unverifiable if it is `signed` or contains a
    signature, and has a duplicate member name.
    """
    warnings = []
    if body.startswith(codecs.BOM_UTF8):
        body = body.removeprefix(codecs.BOM_UTF8)
        warnings.append("it starts with a byte-order mark, which many JSON readers refuse")
    if not body.strip():
        raise MalformedRequest("it is empty", reason=Reason.NOT_JSON)
    if body.lstrip().startswith(b"<"):
        raise MalformedRequest("it is an HTML or XML page, not JSON", reason=Reason.HTML)
    try:
        return strict_json.decode_document(body, limits.json_depth)[0], warnings
    except ValueError as error:
        parse_error = str(error)
    try:
        # A duplicate member name is the only error that a decode and encode round trip removes.
        value, compact = strict_json.decode_document(
            encode_json(msgspec.json.decode(body)), limits.json_depth
        )
    except ValueError, RecursionError:
        raise MalformedRequest(
            f"it cannot be read as JSON in UTF-8: {parse_error}", reason=Reason.NOT_JSON
        ) from None
    if signed or b'"signature":' in compact:
        raise Unverifiable(f"it is signed, but {parse_error}", reason=Reason.DUPLICATE_MEMBER)
    return value, [*warnings, f"{parse_error}; the last one was read"]


def get_string(document: JsonObject, *names: str) -> str:
    """Return the first member in `names` whose value is a non-empty string, or ""."""
    for name in names:
        if isinstance(value := document.get(name), str) and value:
            return value
    return ""


def as_string_list(value: Any) -> list[str]:
    """Return the distinct non-empty strings in the array `value`. A lone string is an array of one."""
    items = value if isinstance(value, list) else [value]
    return list(dict.fromkeys(item for item in items if isinstance(item, str) and item))


def as_dict(value: Any) -> JsonObject:
    """Return `value` if it is a JSON object, and otherwise an empty one."""
    return value if isinstance(value, dict) else {}


def as_dict_list(value: Any) -> list[JsonObject]:
    """Return the JSON objects in the array `value`, or [] if it is not an array."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def report_missing_fields(document: JsonObject, required: Iterable[str], location: str = "it") -> list[str]:
    """Return a single warning that names all missing `required` members, or [] if none is missing."""
    missing = [name for name in required if document.get(name) is None]
    return [f"{location} lacks the required {', '.join(missing)}"] if missing else []


def canonicalize_json(value: Any) -> bytes:
    """Serialize `value` as in RFC 8785. Raises Unverifiable if it has no canonical form."""
    try:
        return rfc8785.dumps(value)
    except ValueError as error:
        raise Unverifiable(f"it has no canonical JSON form: {error}", reason=Reason.MALFORMED) from None


def check_digest(expected: str, content: bytes, label: str) -> None:
    """Raise Unverifiable unless `content` has the digest `expected` (algorithm:hex, SHA-256 or stronger)."""
    algorithm = expected.partition(":")[0]
    if algorithm not in ("sha256", "sha384", "sha512"):
        raise Unverifiable(
            f"the digest of {label}, {format_truncated_repr(expected)}, "
            "is not sha256:, sha384: or sha512: and hex digits",
            reason=Reason.BAD_DIGEST,
        )
    actual = f"{algorithm}:{hashlib.new(algorithm, content).hexdigest()}"
    if actual != expected.lower():
        raise Unverifiable(
            f"{label} has the digest {actual}, not the expected {format_truncated_repr(expected, 140)}",
            reason=Reason.DIGEST_MISMATCH,
        )
