"""Reads and validates a fleet manifest: a TOML file with one [[binding]] table for each binding."""

import difflib
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

import msgspec

from firsthop.core import statements
from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_count, format_truncated_repr, to_utc_datetime
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.core.statements import Method, NonNegativeInteger, Statement
from firsthop.core.subjects import Subject, parse_subject
from firsthop.descriptors.media_types import suggest_media_type
from firsthop.files import open_utf8_file

_MAX_REPORTED_ERRORS = 20
_REQUIRED_KEYS = ("subject", "target", "target_type")


class BindingTerms(msgspec.Struct, frozen=True, kw_only=True):
    """What a publish statement says about its target. Equal terms need no write."""

    target: str
    target_type: str
    method: Method = "artifact"
    target_digest: str | None = None
    ttl: int | None = None
    valid_from: datetime | None = None
    expires_at: datetime | None = None
    successor: str | None = None


class ManifestEntry(msgspec.Struct, frozen=True, kw_only=True):
    """One validated [[binding]] table."""

    number: int
    """The table's position in the manifest, from 1."""
    subject: Subject
    has_implicit_type: bool
    """True for x@y without a `subject_type`, which is read as an agent name."""
    terms: BindingTerms
    listed: bool | None
    """The `list` key. None keeps the present choice."""

    def __str__(self) -> str:
        return f"binding {self.number} ({self.subject})"


class Manifest(msgspec.Struct, frozen=True):
    """The validated entries of a manifest, in file order."""

    entries: tuple[ManifestEntry, ...]

    @classmethod
    def read(cls, path: Path | str, limits: Limits = DEFAULT_LIMITS) -> Manifest:
        """Read the TOML file at `path`.

        Raises:
            MalformedRequest: It is not TOML, or is invalid as for `from_bindings`.
            OSError: It cannot be read.
        """
        with open_utf8_file(Path(path)) as file:
            text = file.read()
        try:
            document = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise MalformedRequest(f"{path} is not valid TOML: {error}") from None
        tables = document.pop("binding", [])
        if document or not isinstance(tables, list):
            found = format_truncated_repr(next(iter(document))) if document else "a single `binding`"
            raise MalformedRequest(f"{path} has {found}; a manifest has only [[binding]] tables")
        try:
            return cls.from_bindings(tables, limits)
        except MalformedRequest as error:
            raise MalformedRequest(f"{path}: {error.detail}", **error.members) from None

    @classmethod
    def from_bindings(
        cls, bindings: Iterable[Mapping[str, Any]], limits: Limits = DEFAULT_LIMITS
    ) -> Manifest:
        """Validate `bindings`, each with the keys of a [[binding]] table, against `limits`.

        Raises:
            MalformedRequest: An entry is invalid or a duplicate. `members["errors"]` names each one.
        """
        entries: dict[tuple[Subject, str], ManifestEntry] = {}
        binding_counts: Counter[Subject] = Counter()
        errors = []
        for number, table in enumerate(bindings, 1):
            try:
                entry = _parse_entry(number, table, limits)
                first = entries.setdefault((entry.subject, entry.terms.target_type), entry)
                if first is not entry:
                    raise MalformedRequest(f"binding {first.number} has the same subject and target_type")
                binding_counts[entry.subject] += 1
                if binding_counts[entry.subject] > limits.bindings_per_subject:
                    raise MalformedRequest(f"a subject has at most {limits.bindings_per_subject} bindings")
            except MalformedRequest as error:
                subject = table.get("subject") if isinstance(table, Mapping) else None
                label = f" ({format_truncated_repr(subject)})" if subject else ""
                errors.append(f"binding {number}{label}: {error.detail}")
        if errors:
            raise create_manifest_error(errors)
        return cls(tuple(entries.values()))

    @property
    def domains(self) -> set[str]:
        """The domains whose proofs cover the entries. An email address names none."""
        return {entry.subject.anchor.name for entry in self.entries if entry.subject.has_direct_path}

    def list_warnings(self) -> list[str]:
        """Return a warning for each target type that is probably misspelled."""
        entries_by_type = {entry.terms.target_type: entry for entry in reversed(self.entries)}
        return [
            f"{entry}: no resolver reads {target_type}. Did you mean {likely_type}?"
            for target_type, entry in entries_by_type.items()
            if (likely_type := suggest_media_type(target_type))
        ]


def create_manifest_error(errors: list[str]) -> MalformedRequest:
    """Return the error that refuses a whole manifest because of `errors`, one for each entry."""
    lines = [
        f"{format_count(len(errors), 'invalid binding', 'invalid bindings')}; nothing was changed",
        *errors,
    ]
    return MalformedRequest("\n".join(lines[: _MAX_REPORTED_ERRORS + 1]), errors=errors)


class _BindingTable(msgspec.Struct, kw_only=True):
    subject: str
    subject_type: str | None = None
    target: str
    target_type: str
    method: Method = "artifact"
    target_digest: str | None = None
    ttl: NonNegativeInteger | None = None
    valid_from: Any = None
    expires_at: Any = None
    successor: str | None = None
    list: bool | None = None


def _parse_entry(number: int, table: object, limits: Limits) -> ManifestEntry:
    fields = _convert_table(table)
    subject = parse_subject(fields.subject, fields.subject_type and fields.subject_type.strip().lower())
    target_type = statements.normalize_media_type(fields.target_type)
    terms = BindingTerms(
        target=statements.normalize_target_url(fields.target, target_type),
        target_type=target_type,
        method=fields.method,
        target_digest=fields.target_digest,
        ttl=fields.ttl,
        valid_from=_parse_absolute_time("valid_from", fields.valid_from),
        expires_at=_parse_absolute_time("expires_at", fields.expires_at),
        successor=None if fields.successor is None else str(parse_subject(fields.successor)),
    )
    if terms.ttl is not None and terms.ttl > limits.longest_ttl:
        raise MalformedRequest(f"ttl must be at most {limits.longest_ttl} seconds, not {terms.ttl}")
    statements.validate_statement(
        Statement(
            action="status",  # checks the other members without parsing the subject again
            index="",
            issued_at=to_utc_datetime(0),
            target_digest=terms.target_digest,
            valid_from=terms.valid_from,
            expires_at=terms.expires_at,
        )
    )
    return ManifestEntry(
        number=number,
        subject=subject.with_type(subject.type),
        has_implicit_type=subject.bare,
        terms=terms,
        listed=fields.list,
    )


def _convert_table(table: object) -> _BindingTable:
    if not isinstance(table, Mapping):
        raise MalformedRequest("it is not a table")
    known_keys = _BindingTable.__struct_fields__
    for key in table:
        if key not in known_keys:
            matches = difflib.get_close_matches(key.lower(), known_keys, n=1)
            advice = f"did you mean {matches[0]}?" if matches else f"the keys are {', '.join(known_keys)}"
            raise MalformedRequest(f"unknown key {format_truncated_repr(key)}; {advice}")
    if missing_keys := [key for key in _REQUIRED_KEYS if key not in table]:
        raise MalformedRequest(f"it needs {' and '.join(missing_keys)}")
    try:
        return msgspec.convert(table, _BindingTable, strict=False)
    except msgspec.ValidationError as error:
        raise MalformedRequest(str(error).replace("`$.", "`")) from None


def _parse_absolute_time(key: str, value: object) -> datetime | None:
    """A duration is refused: it would give another time, and so a write, on every run."""
    if value is None:
        return None
    try:
        text = value.isoformat() if isinstance(value, date) else str(value)
        parsed = datetime.fromisoformat(text.strip().upper())
        return to_utc_datetime((parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp())
    except ValueError, OverflowError:
        raise MalformedRequest(
            f"{key} is {format_truncated_repr(value)}; expected an absolute time such as 2027-06-30 or "
            "2027-06-30T12:00:00Z"
        ) from None
