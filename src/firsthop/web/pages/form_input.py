"""Parses names as people paste them into a form, and suggests other spellings of a name."""

import re
from contextlib import suppress

from firsthop.core.errors import MalformedRequest, Reason
from firsthop.core.subjects import Subject, SubjectType, parse_subject
from firsthop.core.urls import parse_origin

_INVISIBLE_CHARACTERS = re.compile("[\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
# An address with an optional display name, as in a mail header; or text in quotation marks.
_ENCLOSED_TEXT = re.compile(r"""[^<>]*<([^<>]+)>|["“‘]([^"“”‘’]+)["”’]""")
_REASONS = {"domain": Reason.BAD_DOMAIN, "agent-name": Reason.BAD_AGENT_NAME, "email": Reason.BAD_EMAIL}


def clean_pasted_text(text: str) -> str:
    """Remove the display name, brackets, quotation marks and invisible characters that pasting adds."""
    text = _INVISIBLE_CHARACTERS.sub("", text).strip()
    match = _ENCLOSED_TEXT.fullmatch(text.rstrip(",;"))
    return (match[1] or match[2]).strip() if match else text


def parse_pasted_subject(text: str, subject_type: SubjectType | None = None) -> Subject:
    """Parse the form value `text`. Raises MalformedRequest with the reason for `subject_type`'s field."""
    text = clean_pasted_text(text)
    try:
        if subject_type == "domain" and "/" in text:  # the address of any page at the domain
            text = parse_origin(text if "://" in text else f"https://{text}")[1]
        return parse_subject(text, subject_type)
    except MalformedRequest as error:
        reason = _REASONS.get(subject_type or "", Reason.BAD_IDENTITY)
        raise MalformedRequest(error.detail, reason=reason) from None


def list_other_spellings(subject: Subject) -> list[str]:
    """Return identities that are easily confused with `subject`. No stored data is read, or disclosed."""
    domain, spellings = subject.domain or "", []
    local_part, separator, _ = subject.name.rpartition("@")
    match subject.type:
        case "email":
            spellings = [subject.name]
        case "agent-name":
            spellings = [
                str(subject.with_type("email")),
                local_part + separator + domain.removeprefix("www."),
            ]
            spellings = [spelling for spelling in spellings if spelling != subject.name]
        case "domain":
            spellings = [_toggle_www(domain)]
        case "uri":
            spellings = [domain, _toggle_www(domain)]
    valid_spellings = []
    for spelling in spellings:
        with suppress(MalformedRequest):
            parse_subject(spelling)
            valid_spellings.append(spelling)
    return valid_spellings


def _toggle_www(domain: str) -> str:
    return domain.removeprefix("www.") if domain.startswith("www.") else f"www.{domain}"
