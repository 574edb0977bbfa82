"""Parses a file of bindings: CSV, JSON, JSON Lines, or a nanda-index-v2 export."""

import csv
import difflib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TextIO

from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits
from firsthop.core.statements import DNS_AID_MEDIA_TYPE, normalize_media_type, normalize_target_url
from firsthop.core.strict_json import decode_document
from firsthop.core.subjects import parse_subject
from firsthop.index.registry.attestation import Attestation
from firsthop.index.registry.import_csv import read_csv_records, resembles_binding

_COLUMNS = ("subject", "targettype", "targeturl", "subjecttype", "method", "ttl")
_EXPECTED_COLUMNS = "subject, targetType and targetUrl, and optionally subjectType, method and ttl"
_MAX_LINES_BEFORE_HEADER = 50
_MAX_JSON_DEPTH = 100


def parse_import_file(file: TextIO, limits: Limits) -> Iterator[tuple[str, Attestation | None]]:
    """Yield each row's location, such as "line 7", and its binding (None for an inactive v2 record).

    Raises MalformedRequest with the location and the cause.
    """
    for location, fields in _parse_records(file, limits):
        try:
            yield location, _parse_attestation(fields)
        except MalformedRequest as problem:
            raise MalformedRequest(f"{location}: {problem.detail}") from None


def _parse_records(file: TextIO, limits: Limits) -> Iterator[tuple[str, object]]:
    prefix = file.read(4096)
    file.seek(0)
    lines = _read_lines(file, limits.import_line_bytes)
    if re.match(r"\s*\[", prefix):
        return _parse_json_array(file, limits.import_array_bytes)
    return _parse_json_lines(lines) if re.match(r"\s*\{", prefix) else _parse_csv(lines)


def _read_lines(file: TextIO, max_length: int) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(max_length + 1), ""), 1):
        if len(line) > max_length:
            raise MalformedRequest(f"line {number} is over the limit of {max_length:,} characters")
        yield line


def _decode_json(text: str, location: str) -> Any:
    try:
        return decode_document(text.encode(), _MAX_JSON_DEPTH)[0]
    except ValueError as error:
        raise MalformedRequest(f"{location}: {error}") from None


def _parse_json_array(file: TextIO, max_length: int) -> Iterator[tuple[str, object]]:
    text = file.read(max_length + 1)
    if len(text) > max_length:
        raise MalformedRequest(f"a JSON array may have {max_length:,} characters; use JSON Lines for more")
    return ((f"record {number}", record) for number, record in enumerate(_decode_json(text, "the array"), 1))


def _parse_json_lines(lines: Iterable[str]) -> Iterator[tuple[str, object]]:
    for number, line in enumerate(lines, 1):
        if line := line.strip():
            yield (
                f"line {number}",
                _decode_json(line, f"line {number} (JSON Lines has one whole object a line)"),
            )


def _parse_csv(lines: Iterator[str]) -> Iterator[tuple[str, object]]:
    first_lines = list(itertools.islice(lines, _MAX_LINES_BEFORE_HEADER))
    skipped_line_count, delimiter, header = _find_header(first_lines)
    data_lines = itertools.chain(first_lines[skipped_line_count:], lines)
    for line_number, cells in read_csv_records(data_lines, delimiter, skipped_line_count + 1):
        location = f"line {line_number}"
        if "".join(cells[len(header) :]).strip():
            raise MalformedRequest(
                f"{location} has more cells than columns; quote a cell that holds {delimiter!r}"
            )
        if "".join(cells).strip() and cells != header:
            yield location, dict(zip(header, cells, strict=False))


def _find_header(first_lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the number of lines before the data, the delimiter and the columns. Skips title rows."""
    for number, line in enumerate(first_lines):
        for delimiter in ",;\t|":
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            names = [_normalize_name(cell) for cell in cells]
            if set(_COLUMNS[:3]) <= set(names):
                if duplicates := [name for name in _COLUMNS if names.count(name) > 1]:
                    raise MalformedRequest(f"line {number + 1}: the column {duplicates[0]} appears twice")
                for skipped_number, skipped_line in enumerate(first_lines[:number], 1):
                    if resembles_binding(skipped_line):
                        raise MalformedRequest(
                            f"line {skipped_number} is a binding, but the header is on line {number + 1}"
                        )
                return number + 1, delimiter, cells
            is_data = len(cells) >= 3 and cells[2].strip().lower().startswith(("https://", "dns:"))
            if is_data and not "".join(first_lines[:number]).strip():
                return number, delimiter, list(_COLUMNS)
    raise MalformedRequest(f"the file is not JSON and has no header row with the columns {_EXPECTED_COLUMNS}")


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


@lru_cache(maxsize=256)
def _parse_column_name(name: str) -> str:
    normalized = _normalize_name(name)
    # Unknown columns are ignored, but ignoring a misspelled known column would change the row's meaning.
    if normalized not in _COLUMNS and (
        close_matches := difflib.get_close_matches(normalized, _COLUMNS, 1, 0.82)
    ):
        raise MalformedRequest(
            f"is {format_truncated_repr(name)} meant to be {close_matches[0]}? "
            f"The columns are {_EXPECTED_COLUMNS}"
        )
    return normalized


def _parse_attestation(record: object) -> Attestation | None:
    if not isinstance(record, dict):
        raise MalformedRequest(f"expected an object with {_EXPECTED_COLUMNS}")
    if "subject" not in record and ("org_id" in record or "identifier" in record):
        record = _convert_nanda_v2_record(record)
        if record is None:
            return None
    fields = {_parse_column_name(name): value for name, value in record.items()}
    subject, target_type, url, subject_type, method, ttl = (_get_string(fields, name) for name in _COLUMNS)
    if not (subject and target_type and url):
        raise MalformedRequest(
            f"{'targetUrl' if subject and target_type else 'targetType' if subject else 'subject'} is missing"
        )
    if method.lower() not in ("", "artifact", "gateway"):
        raise MalformedRequest(f"method {format_truncated_repr(method)} is neither artifact nor gateway")
    if ttl and not re.fullmatch(r"[0-9]{1,9}(\.0{1,2})?", ttl):
        raise MalformedRequest(f"ttl {format_truncated_repr(ttl)} is not a whole number of seconds")
    target_type = normalize_media_type(target_type)
    return Attestation(
        parse_subject(subject, re.sub("[_ ]", "-", subject_type.lower()) or None),
        target_type,
        normalize_target_url(url, target_type),
        "gateway" if method.lower() == "gateway" else "artifact",
        int(float(ttl)) if ttl else None,
    )


def _get_string(fields: Mapping[str, object], name: str) -> str:
    value = fields.get(name)
    if isinstance(value, str):
        return value.strip()
    if value is None or name == "ttl":
        return "" if value is None else str(value)
    raise MalformedRequest(f"{name} must be text, not {format_truncated_repr(value)}")


def _convert_nanda_v2_record(record: dict[str, Any]) -> dict[str, object] | None:
    """Convert a nanda-index-v2 IndexRecord or catalog entry to a row; return None if it is inactive."""
    extensions = record.get("extensions")
    nanda_extension = extensions.get("org.projectnanda") if isinstance(extensions, dict) else None
    nanda_extension = nanda_extension if isinstance(nanda_extension, dict) else {}
    if record.get("status", nanda_extension.get("status", "active")) != "active":
        return None
    target_type = record.get("media_type") or record.get("type") or "application/ai-catalog+json"
    url, data = record.get("registry_url") or record.get("url"), record.get("data")
    if not url and target_type == DNS_AID_MEDIA_TYPE and isinstance(data, dict):
        name = data.get("agentDiscoveryName") or data.get("organizationDiscoveryName")
        url = f"dns:{name}" if name else None
    identifier = record.get("identifier")
    return {
        "subject": identifier if str(identifier).lower().startswith("urn:") else record.get("domain"),
        "targetType": target_type,
        "targetUrl": url,
        "ttl": record.get("ttl_seconds", nanda_extension.get("ttlSeconds")),
    }
