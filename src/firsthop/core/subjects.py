"""Parses an identity in any supported notation to its canonical subject, for both server and client."""

import re
from collections.abc import Callable
from functools import cache
from typing import Literal, get_args
from urllib.parse import unquote

import msgspec
from publicsuffixlist import PublicSuffixList

from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import parse_did_key
from firsthop.core.urls import normalize_host_name, normalize_url, parse_origin

SubjectType = Literal["domain", "agent-name", "email", "uri", "urn", "did", "platform", "workload"]
SUBJECT_TYPES: tuple[SubjectType, ...] = get_args(SubjectType)
MAX_SUBJECT_LENGTH = 2048  # the length that SPIFFE requires implementations to support

_ATOM = r"[a-z0-9!#$%&'*+/=?^_`{|}~-]+"
_LOCAL_PART = re.compile(rf"{_ATOM}(?:\.{_ATOM})*")
_PCHAR = r"(?:[A-Za-z0-9._~!$&'()*+,;=:@-]|%[0-9A-Fa-f]{2})"
_URN = re.compile(r"(?i:urn):([A-Za-z0-9][A-Za-z0-9-]{0,30}[A-Za-z0-9]):(.+?)(?:(?:\?[+=]|#).*)?")
_NSS = re.compile(rf"{_PCHAR}(?:{_PCHAR}|/)*")
_DID = re.compile(r"(?i:did):([A-Za-z0-9]+):((?:[A-Za-z0-9._:-]|%[0-9A-Fa-f]{2})+)(?<!:)")
_SPIFFE = re.compile(r"(?i:spiffe)://([A-Za-z0-9._-]{1,255})((?:/(?!\.\.?(?:/|$))[A-Za-z0-9._-]+)*)")
_PLATFORM = re.compile(r"[a-z][a-z0-9-]*:[a-z0-9._-]+(?:/[a-z0-9._-]+)*")
_PERCENT_ESCAPE = re.compile("%[0-9a-fA-F]{2}")
_WHITESPACE = re.compile(r"\s")


class Subject(msgspec.Struct, frozen=True):
    """A canonical subject. Create one with `parse_subject`."""

    type: SubjectType
    name: str
    """The canonical text."""
    domain: str | None = None
    """The domain in the subject, if it has one."""
    bare: bool = False
    """True for x@y with no type. The index treats it as an email if y was never a proved domain."""

    def __str__(self) -> str:
        """Return text that `parse_subject` parses to this subject without a `type` argument."""
        if self.type == "email":
            return "mailto:" + self.name.replace("%", "%25").replace("?", "%3F")
        return self.name

    @property
    def anchor(self) -> Subject:
        """The subject whose evidence covers this one."""
        if self.domain and self.type in ("agent-name", "uri", "urn"):
            return Subject("domain", self.domain, self.domain)
        return self

    @property
    def has_direct_path(self) -> bool:
        """Whether the subject can be published in DNS or at a well-known URL of its domain."""
        return self.anchor.type == "domain"

    def with_type(self, type: SubjectType) -> Subject:
        """Return a copy with the explicit `type`, to disambiguate a bare x@y."""
        return Subject(type, self.name, self.domain)


def parse_subject(text: str, type: str | None = None) -> Subject:
    """Parse the identity `text`, of the subject type `type` if given. Raise MalformedRequest if invalid."""
    text = text.strip()
    if type is not None and type not in SUBJECT_TYPES:
        raise MalformedRequest(
            f"the subject type {format_truncated_repr(type)} is not one of {', '.join(SUBJECT_TYPES)}"
        )
    if not text or len(text) > MAX_SUBJECT_LENGTH:
        raise MalformedRequest(f"an identity has 1 to {MAX_SUBJECT_LENGTH} characters, not {len(text)}")
    if _WHITESPACE.search(text):
        raise MalformedRequest(
            f"{format_truncated_repr(text)} is not an identity, such as a domain, "
            "name@domain or a DID. To find a "
            "capability by words, use catalogue search: `firsthop search`, or GET /ai-market/v2/search"
        )
    scheme, colon, _ = text.partition(":")
    scheme = scheme.lower()
    if not colon:
        subject = _parse_address(text, type) if "@" in text else _parse_domain(text.removesuffix("/"))
    else:
        subject = _PARSERS_BY_SCHEME.get(scheme, _parse_platform)(text)
    if type == "domain" and subject.type == "uri" and subject.name == f"{scheme}://{subject.domain}/":
        return subject.anchor
    if type not in (None, subject.type) and not (type == scheme == "urn"):
        raise MalformedRequest(f"{format_truncated_repr(text)} is of type {subject.type}, not {type}")
    if len(subject.name) > MAX_SUBJECT_LENGTH:
        raise MalformedRequest(f"in canonical form this identity is over {MAX_SUBJECT_LENGTH} characters")
    return subject


def get_registered_domain(domain: str) -> str:
    """Return the public suffix of `domain` plus one label. Quotas are counted per registered domain."""
    return _load_public_suffixes().privatesuffix(domain) or domain


def get_party(subject: Subject) -> str:
    """Return the registered domain, mailbox, platform account, trust domain or DID behind `subject`."""
    if subject.type == "email":
        # Not the domain, so that one user cannot exhaust a mail provider's quota.
        return f"{subject.name.partition('@')[0].partition('+')[0]}@{subject.domain}"
    if subject.domain:
        return get_registered_domain(subject.domain)
    return subject.name.removeprefix("spiffe://").partition("/")[0]


@cache
def _load_public_suffixes() -> PublicSuffixList:
    return PublicSuffixList()


def _normalize_registrable_host(text: str) -> str:
    """Normalize the host name `text`. Raise MalformedRequest if it is a public suffix."""
    name = normalize_host_name(text)
    if _load_public_suffixes().is_public(name):
        raise MalformedRequest(
            f"{format_truncated_repr(name)} is a public suffix, not a registrable domain"
            + ("" if "." in name else ". To find a capability by words, use catalogue search")
        )
    return name


def _parse_domain(text: str) -> Subject:
    name = _normalize_registrable_host(text)
    return Subject("domain", name, name)


def _parse_address(text: str, type: str | None) -> Subject:
    local_part, _, host = text.rpartition("@")
    if not (
        local_part.isascii()
        and len(local_part) <= 64
        and _LOCAL_PART.fullmatch(local_part := local_part.lower())
    ):
        raise MalformedRequest(
            f"the part before the @ of {format_truncated_repr(text)} must be 1 to 64 "
            "ASCII letters, digits or symbols "
            "such as . _ + -"
        )
    if type != "email":
        domain = _normalize_registrable_host(host)
        return Subject("agent-name", f"{local_part}@{domain}", domain, bare=type is None)
    # No public suffix check for an email address, because some mail providers are on the list.
    domain = normalize_host_name(host)
    if "." not in domain:
        raise MalformedRequest(f"the domain of {format_truncated_repr(text)} has no dot")
    return Subject("email", f"{local_part}@{domain}", domain)


def _parse_mailto(text: str) -> Subject:
    return _parse_address(unquote(text[len("mailto:") :].partition("?")[0]), "email")


def _parse_uri(text: str) -> Subject:
    url = normalize_url(text)
    return Subject("uri", url, _normalize_registrable_host(parse_origin(url)[1]))


def _uppercase_escapes(text: str) -> str:
    return _PERCENT_ESCAPE.sub(lambda escape: escape[0].upper(), text)


def _parse_urn(text: str) -> Subject:
    match = _URN.fullmatch(text)
    if not match:
        raise MalformedRequest(
            f"{format_truncated_repr(text)} is not a URN of the form urn:namespace:name (RFC 8141)"
        )
    namespace, parts = match[1].lower(), match[2].split(":")
    domain = None
    if namespace in ("ai", "air"):
        keyword = parts[0].lower() if namespace == "ai" and len(parts) > 1 else ""
        if keyword == "email":
            return _parse_address(unquote(":".join(parts[1:])), "email")
        domain_index = 1 if keyword == "domain" else 0
        if domain_index or "." in parts[0]:
            domain, remaining_parts = (
                _normalize_registrable_host(parts[domain_index]),
                parts[domain_index + 1 :],
            )
            if domain_index and not remaining_parts:
                return _parse_domain(domain)
            if (
                (domain_index or namespace == "air")
                and len(remaining_parts) == 2
                and remaining_parts[0].lower() == "agent"
            ):
                return _parse_address(f"{unquote(remaining_parts[1])}@{domain}", "agent-name")
            parts = [*["domain"] * domain_index, domain, *remaining_parts]
    name = _uppercase_escapes(":".join(parts))
    if not _NSS.fullmatch(name):
        raise MalformedRequest(
            f"{format_truncated_repr(text)} contains a character that a URN must percent-encode (RFC 8141)"
        )
    return Subject("urn", f"urn:{namespace}:{name}", domain)


def _parse_did(text: str) -> Subject:
    match = _DID.fullmatch(text)
    if not match:
        raise MalformedRequest(
            f"{format_truncated_repr(text)} is not a DID of the form "
            "did:method:id, with no path, query or fragment"
        )
    method, identifier = match[1].lower(), _uppercase_escapes(match[2])
    domain = None
    if method == "web":
        authority, colon, path = identifier.partition(":")
        host, port_separator, port = authority.partition("%3A")
        if port_separator and not (port.isdigit() and 0 < int(port) < 65536):
            raise MalformedRequest(
                f"the port of {format_truncated_repr(text)} is not a number from 1 to 65535"
            )
        if colon and any(unquote(part) in ("", ".", "..") or "%2F" in part for part in path.split(":")):
            raise MalformedRequest(
                f"the path of {format_truncated_repr(text)} has an empty, dot or slash segment"
            )
        domain = _normalize_registrable_host(host)
        identifier = domain + (f"%3A{int(port)}" if port_separator else "") + colon + path
    elif method == "key" and (identifier.lower().startswith("z6mk") or not identifier.startswith("z")):
        parse_did_key(f"did:key:{identifier}")
    return Subject("did", f"did:{method}:{identifier}", domain)


def _parse_spiffe_id(text: str) -> Subject:
    match = _SPIFFE.fullmatch(text)
    if not match:
        raise MalformedRequest(
            f"{format_truncated_repr(text)} is not a SPIFFE ID: expected "
            "spiffe://trust-domain/path in letters, digits and "
            ". _ -, with no port, query, dot segment or final slash"
        )
    return Subject("workload", f"spiffe://{match[1].lower()}{match[2]}")


def _parse_platform(text: str) -> Subject:
    name = text.lower().removesuffix("/")
    if not (text.isascii() and _PLATFORM.fullmatch(name)):
        raise MalformedRequest(
            f"{format_truncated_repr(text)} is not an identity: expected a domain, "
            "name@domain, mailto:, https://, urn:, "
            "did:, spiffe://, or a platform name such as github:owner/repo"
        )
    return Subject("platform", name)


_PARSERS_BY_SCHEME: dict[str, Callable[[str], Subject]] = {
    "mailto": _parse_mailto,
    "https": _parse_uri,
    "http": _parse_uri,
    "urn": _parse_urn,
    "did": _parse_did,
    "spiffe": _parse_spiffe_id,
}
