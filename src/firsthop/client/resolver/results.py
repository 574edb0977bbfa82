"""Result types: the public `Resolution`, and the intermediate result of following one path."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

import msgspec

from firsthop.client.descriptor_checks import Finding
from firsthop.client.resolver.config import Query
from firsthop.client.tracing import Hop
from firsthop.core.errors import NotFound, Reason, Unavailable, Unverifiable
from firsthop.core.statements import Method
from firsthop.core.subjects import Subject, SubjectType
from firsthop.core.targets import Target
from firsthop.descriptors.media_types import canonicalize_media_type
from firsthop.descriptors.model import Descriptor, Endpoint


class Pointer(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The location, media type and optional digest of a target."""

    method: Method
    target_type: str
    target_url: str
    target_digest: str | None = None


class UnreachableIndex(msgspec.Struct, frozen=True):
    """An index that did not respond to the revocation check of a direct result."""

    index: str
    detail: str


class Resolution(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """The result of a resolve. Deeply immutable, because callers share cached instances."""

    subject: str
    subject_type: SubjectType
    """For a bare `x@y`, "agent-name" or "email"."""
    target: Pointer
    """The last pointer followed. After a catalog, the subject's entry in it."""
    descriptor: Descriptor | None
    endpoint: Endpoint | None
    """The preferred endpoint that is safe to call. The resolver does not call it."""
    path: Literal["direct", "registry"]
    source: str
    """The registry's URL, or the URL or `dns:` name at which the direct path started."""
    signed: bool = False
    """Whether the response verified under the index's pinned key. A direct result relies on TLS or DNS."""
    binding: Target | None = None
    alternatives: tuple[Pointer, ...] = ()
    """The subject's other bindings, or a domain's catalog beside its card, which `target_type` selects."""
    agents: tuple[str, ...]
    """The agent names that a domain lists in DNS."""
    checked: tuple[Finding, ...]
    """What the resolver verified."""
    asserted: tuple[Finding, ...]
    """What another party claims and the resolver did not verify."""
    owner_changed_at: datetime | None = None
    ends_at: datetime | None = None
    """The end date that the publisher set."""
    successor: str | None = None
    """The subject that replaces this one. The resolver never follows it."""
    notices: tuple[str, ...]
    """Human-readable warnings."""
    unheard: tuple[UnreachableIndex, ...] = ()
    """The indexes whose revocation check was skipped. Empty unless the policy has `unsafe_fail_open`."""
    hops: tuple[Hop, ...] = ()
    cached: bool = False
    """If true, `hops` is the trace of the resolve that filled the cache."""

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that `firsthop resolve --json` prints."""
        descriptor = self.descriptor
        members = msgspec.to_builtins(msgspec.structs.replace(self, descriptor=None)) | {
            "descriptor": descriptor and descriptor.to_summary() | {"document": descriptor.document}
        }
        # The round trip turns tuples into lists.
        return msgspec.json.decode(msgspec.json.encode(members), type=dict[str, Any])

    def __repr__(self) -> str:
        return f"<Resolution {self.subject} → {self.target.target_url}, by {self.source}>"


@dataclass
class PathResult:
    """The result of following one path from a pointer to a descriptor.

    Only the traversal that created it mutates it. A completed result is cached and shared.
    """

    subject: Subject
    source: str
    target: Pointer
    expires_at: float
    descriptor: Descriptor | None = None
    endpoint: Endpoint | None = None
    agents: tuple[str, ...] = ()
    alternatives: tuple[Pointer, ...] = ()
    route: list[tuple[Subject, str]] = field(default_factory=list)
    """Each URL traversed, with the subject for which an index may have revoked it."""
    checked: list[Finding] = field(default_factory=list)
    asserted: list[Finding] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    size_bytes: int = 0
    """The total size of the fetched documents."""

    @contextmanager
    def restore_on_error(self) -> Iterator[None]:
        """Undo the changes made in the block if it raises NotFound or Unavailable."""
        fields = {
            name: list(value) if isinstance(value, list) else value for name, value in vars(self).items()
        }
        try:
            yield
        except NotFound, Unavailable:
            vars(self).update(fields)
            raise

    def limit_expiry(self, timestamp: float | None) -> None:
        """Lower `expires_at` to `timestamp`, unless that is None or later."""
        if timestamp is not None:
            self.expires_at = min(self.expires_at, timestamp)

    def check_requirements(self, query: Query) -> None:
        """Raise NotFound if the target type differs from `query`, or Unverifiable if it needs a signature."""
        url, target_type = self.target.target_url, canonicalize_media_type(self.target.target_type)
        if query.target_type not in (None, target_type):
            raise NotFound(f"{self.subject} has no target of the type {query.target_type} at {url}")
        if query.policy.trust.require_signature and self.descriptor is None:
            raise Unverifiable(
                f"a signed descriptor is required, and none was read at {url}", reason=Reason.UNSIGNED
            )
