"""The draft's externally observable requirements, and the report on them."""

from typing import Literal

import msgspec

from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_truncated_repr, parse_time
from firsthop.core.urls import is_loopback, parse_origin

type CheckStatus = Literal["pass", "fail", "warning", "not-applicable"]
type CheckResult = tuple[CheckStatus, str]
PASS: CheckResult = ("pass", "")

DRAFT = "draft-artamokhov-dawn-marketplace-discovery-00"
# id: section, requirement
REQUIREMENTS = {
    "https": ("2", "The index is served over https"),
    "well-known": ("2", "GET /.well-known/agent-marketplace gives a discovery document"),
    "head": ("2", "HEAD is answered too"),
    "conditional": ("2", "Conditional requests are honoured"),
    "media-type": ("2", "Its media type is application/json"),
    "discovery-json": ("2", "It is a JSON object"),
    "name": ("2", "name is a string"),
    "protocol-versions": ("2", "protocol_versions is an array of strings"),
    "catalogue-url": ("2", "catalogue_url is an absolute https URI"),
    "signer-public-key": ("2", "signer_public_key is there if the catalogue is signed"),
    "signature-profile": ("2", "signature_profile is there if the catalogue is signed"),
    "capabilities-count": ("2", "capabilities_count is a number"),
    "discovery-time": ("2", "generated_at is an RFC 3339 time"),
    "peers": ("2", "peers lists the URIs of discovery documents"),
    "catalogue-json": ("3", "The catalogue is a JSON object"),
    "protocol-version": ("3.1", "Its protocol_version is one that the index lists"),
    "catalogue-time": ("3.1", "Its generated_at is an RFC 3339 time"),
    "capabilities": ("3.1", "Its capabilities is an array"),
    "entries": ("3.1", "Each entry has a name, a description and an input_schema"),
    "signature-object": ("3.3", "Its signature is an object with an algorithm and a value"),
    "algorithm": ("5.1", "The algorithm is ed25519"),
    "encodings": ("5.1", "Keys and signatures are in standard, padded base64"),
    "signature": ("5.2", "The advertised key signed the canonical string, with both digests"),
    "numbers": ("5.3", "Integers are digested with no fractional part"),
    "strict-signature": ("5.4", "The key and R are not of small order, and S is below the group order"),
    "retrieval": ("6.3", "The catalogue can be fetched with no redirect and no private address"),
    "rotation": ("6.4", "The key that you pinned is still served"),
    "freshness": ("-04", "The catalogue is neither too old nor dated ahead"),
}


class Finding(msgspec.Struct, frozen=True):
    """The result for one requirement."""

    id: str
    section: str
    requirement: str
    result: CheckStatus
    """A violated MUST fails. A violated SHOULD, or an interoperability risk, is a warning."""
    detail: str


class Report(msgspec.Struct, frozen=True):
    """One finding for each requirement. `conforms` is True if none failed."""

    index: str
    draft: str
    conforms: bool
    findings: list[Finding]

    @classmethod
    def from_results(cls, index: str, results: dict[str, CheckResult]) -> Report:
        """Build the report on `index`. A requirement missing from `results` is not applicable."""
        untested: CheckResult = ("not-applicable", "cannot be tested until the failures above are fixed")
        findings = [
            Finding(id, section, requirement, *results.get(id, untested))
            for id, (section, requirement) in REQUIREMENTS.items()
        ]
        return cls(index, DRAFT, all(finding.result != "fail" for finding in findings), findings)


def check_condition(condition: object, value: object) -> CheckResult:
    """Pass if `condition` is true, and otherwise fail with `value` in the detail."""
    return (
        PASS
        if condition
        else ("fail", "it is missing" if value is None else f"it is {format_truncated_repr(value)}")
    )


def check_timestamp(value: object) -> CheckResult:
    """Pass if `value` is an RFC 3339 timestamp."""
    try:
        parse_time(value if isinstance(value, str) else "")
    except MalformedRequest:
        return check_condition(False, value)
    return PASS


def check_https_url(value: object) -> CheckResult:
    """Pass if `value` is an absolute https URL. Plain http on loopback is a warning."""
    try:
        scheme, host, _ = parse_origin(value if isinstance(value, str) else "")
    except MalformedRequest:
        return check_condition(False, value)
    if scheme == "http" and is_loopback(host):
        return "warning", "plain http is accepted only on loopback"
    return check_condition(scheme == "https", value)
