"""A registry's reply to one lookup, in a form that does not depend on the registry's protocol."""

from datetime import datetime
from typing import Self

import msgspec

from firsthop.client.descriptor_checks import Finding
from firsthop.client.resolver.cache import CacheDependency
from firsthop.client.resolver.results import Pointer
from firsthop.core.errors import MalformedRequest, Problem, Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.statements import DNS_AID_MEDIA_TYPE, SignedStatement
from firsthop.core.subjects import Subject, parse_subject
from firsthop.core.targets import Target
from firsthop.descriptors.json_documents import as_dict_list, get_string
from firsthop.descriptors.media_types import AI_CATALOG

CONTAINER_TYPES = (AI_CATALOG, DNS_AID_MEDIA_TYPE)
"""The target types in which a subject can be looked up."""


class BindingCandidate(msgspec.Struct, frozen=True, kw_only=True):
    """One pointer from a registry that passed every check that the registry's protocol supports."""

    subject: Subject
    """The subject of the binding: the requested subject, or its domain."""
    pointer: Pointer
    ttl: float
    expires_at: float = float("inf")
    ends_at: datetime | None = None
    """The end date that the publisher set. `expires_at` also reflects the expiry of renewable evidence."""
    successor: str | None = None
    binding: Target | None = None
    owner_statement: SignedStatement | None = None
    """The statement that the subject's owner signed: the delegation if there is one."""
    checked: tuple[Finding, ...] = ()
    asserted: tuple[Finding, ...] = ()


class InactiveTarget(msgspec.Struct, frozen=True):
    """A target listed in a registry's unsigned error. A field that the registry omitted is empty."""

    target_type: str
    target_url: str
    status: str
    id: str
    revision: object


class RegistryReply(msgspec.Struct, frozen=True):
    """A registry's reply to one lookup: usable `candidates`, or the `error` that says why there are none."""

    index: str
    dependency: CacheDependency
    candidates: tuple[BindingCandidate, ...] = ()
    error: Problem | None = None
    inactive_targets: tuple[InactiveTarget, ...] = ()
    signed: bool = False

    @classmethod
    def from_error(cls, index: str, dependency: CacheDependency, error: Problem) -> Self:
        """Create a reply without candidates, parsing the `targets` member of `error`."""
        targets = tuple(
            InactiveTarget(
                get_string(target, "targetType"),
                get_string(target, "targetUrl"),
                get_string(target, "status"),
                get_string(target, "id"),
                target.get("revision"),
            )
            for target in as_dict_list(error.members.get("targets"))
        )
        error.members["index"] = index
        return cls(index, dependency, error=error, inactive_targets=targets)


def match_response_subject(requested: Subject, name: str, subject_type: str | None) -> Subject:
    """Return the subject that a response identifies by `name` and `subject_type`, with a definite type.

    Raises Unverifiable if it is not the `requested` subject.
    """
    is_email_match = requested.bare and subject_type == "email"
    if name == requested.name and (subject_type == requested.type or is_email_match):
        return requested.with_type("email" if is_email_match else requested.type)
    try:
        parsed = parse_subject(name, subject_type)
    except MalformedRequest:
        parsed = None
    if parsed and parsed.name == requested.name:
        if parsed.type == requested.type or (parsed.bare and requested.type == "email"):
            return requested.with_type(requested.type)
        if requested.bare and parsed.type == "email":
            return parsed
    raise Unverifiable(
        f"it is for the {subject_type or 'subject'} {format_truncated_repr(name)}, "
        f"not for the {requested.type} {requested.name}",
        reason=Reason.WRONG_SUBJECT,
    )
