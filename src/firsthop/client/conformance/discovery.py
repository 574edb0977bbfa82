"""Checks of the discovery document's members (section 2)."""

from typing import Any

from firsthop.client.conformance.findings import (
    PASS,
    CheckResult,
    check_condition,
    check_https_url,
    check_timestamp,
)
from firsthop.core.discovery import SIGNATURE_PROFILE
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.urls import DISCOVERY_PATH

_MISSING_RECOMMENDED: CheckResult = ("warning", "it is recommended, and missing")
UNSIGNED: CheckResult = ("not-applicable", "the catalogue is not signed, so readers that pin a key refuse it")


def check_discovery(document: dict[str, Any], *, signed: bool) -> dict[str, CheckResult]:
    """Check each member of `document`. The key and the profile are required only if `signed`."""
    name, key, profile = map(document.get, ("name", "signer_public_key", "signature_profile"))
    count, generated_at = document.get("capabilities_count"), document.get("generated_at")
    return {
        "name": check_condition(isinstance(name, str), name),
        "protocol-versions": _check_versions(document.get("protocol_versions")),
        "catalogue-url": _check_catalogue_url(document),
        "signer-public-key": check_condition(isinstance(key, str), key) if signed else UNSIGNED,
        "signature-profile": _check_profile(profile) if signed else UNSIGNED,
        "capabilities-count": _MISSING_RECOMMENDED
        if count is None
        else check_condition(type(count) in (int, float), count),
        "discovery-time": _MISSING_RECOMMENDED if generated_at is None else check_timestamp(generated_at),
        "peers": _check_peers(document["peers"])
        if "peers" in document
        else ("not-applicable", "it is optional"),
    }


def _is_string_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _check_versions(versions: object) -> CheckResult:
    if versions == []:
        return "fail", "it is empty, so no reader can use the index"
    return check_condition(_is_string_list(versions), versions)


def _check_catalogue_url(document: dict[str, Any]) -> CheckResult:
    if "catalogue_url" not in document and "manifest_url" in document:
        return "fail", "there is only manifest_url, its deployed name"
    return check_https_url(document.get("catalogue_url"))


def _check_profile(profile: object) -> CheckResult:
    if isinstance(profile, str) and profile != SIGNATURE_PROFILE:
        return (
            "warning",
            f"{format_truncated_repr(profile)} is not the draft's profile, so the signature is not tested",
        )
    return check_condition(profile == SIGNATURE_PROFILE, profile)


def _check_peers(peers: Any) -> CheckResult:
    if not _is_string_list(peers):
        return check_condition(False, peers)
    for peer in peers:
        if check_https_url(peer)[0] == "fail":
            return "fail", f"{format_truncated_repr(peer)} is not an absolute https URI"
    for peer in peers:
        if not peer.endswith(DISCOVERY_PATH):
            return "warning", f"{format_truncated_repr(peer)} does not end in {DISCOVERY_PATH}"
    return PASS
