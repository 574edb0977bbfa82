"""Selects the manifest entries that a direct path of one domain can carry."""

import time
from collections.abc import Callable

import msgspec

from firsthop.client.fleet.manifest import Manifest, ManifestEntry
from firsthop.client.fleet.plan import Plan
from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_time, format_truncated_repr
from firsthop.core.subjects import Subject, parse_subject

UNLISTED_REASON = "it is not listed; set list = true, or use --include-unlisted"


class Omission(msgspec.Struct, frozen=True, rename="camel"):
    """A manifest entry that an export, or a part of it, leaves out."""

    subject: str
    target_type: str
    reason: str


class Export(msgspec.Struct, frozen=True, rename="camel"):
    """The text of an exported file, with what it holds and what it leaves out."""

    content: str
    subjects: list[str]
    omitted: list[Omission]
    warnings: list[str]


class EntrySelection:
    """The `entries` of `manifest` under `domain`, one for each subject, for which `get_reason` returns None.

    With a `plan`, an entry that is not live at the index, as the manifest describes it, is also omitted.
    Raises MalformedRequest if `domain` is invalid, or if the manifest has no entry under it.
    """

    def __init__(
        self,
        manifest: Manifest,
        domain: str,
        plan: Plan | None,
        get_reason: Callable[[ManifestEntry], str | None],
    ) -> None:
        self.domain = parse_subject(domain, "domain").name
        if self.domain not in manifest.domains:
            raise MalformedRequest(
                f"the manifest has no binding under {self.domain}; "
                f"its domains are {format_truncated_repr(sorted(manifest.domains))}"
            )
        self.omitted: list[Omission] = []
        self.warnings: list[str] = []
        self._now = time.time()
        self._live_entries = {step.entry for step in plan.steps if step.is_live} if plan else None
        entries_by_subject: dict[Subject, ManifestEntry] = {}
        for entry in manifest.entries:
            if reason := self._get_common_reason(entry) or get_reason(entry):
                self.omit_entry(entry, reason)
            elif (first := entries_by_subject.setdefault(entry.subject, entry)) is not entry:
                self.omit_entry(entry, f"a name has one target here, and that is binding {first.number}")
            elif expires_at := entry.terms.expires_at:
                self.warnings.append(
                    f"{entry.subject} expires at {format_time(expires_at)}; export again then"
                )
        self.entries = list(entries_by_subject.values())

    def omit_entry(self, entry: ManifestEntry, reason: str) -> None:
        """Report that `entry` is left out because of `reason`."""
        self.omitted.append(Omission(str(entry.subject), entry.terms.target_type, reason))

    def build_export(self, content: str) -> Export:
        """Return the export whose file has `content`."""
        return Export(content, [str(entry.subject) for entry in self.entries], self.omitted, self.warnings)

    def _get_common_reason(self, entry: ManifestEntry) -> str | None:
        subject, terms = entry.subject, entry.terms
        if not subject.has_direct_path:
            return f"a subject of type {subject.type} has no direct path"
        if subject.domain != self.domain:
            return "it is under another domain"
        if terms.method == "gateway":
            return "its target is a gateway, not a document"
        if terms.target[:4].lower() == "dns:":
            return "its target is a DNS name, not a document"
        if terms.valid_from and self._now < terms.valid_from.timestamp():
            return "its valid_from is in the future"
        if terms.expires_at and terms.expires_at.timestamp() <= self._now:
            return "its expires_at has passed"
        if self._live_entries is not None and entry not in self._live_entries:
            return "it is not live at the index with these options"
        return None
