"""The order of the versions of one server or artifact."""

from contextlib import suppress

from semver import Version

from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import parse_time

VersionSortKey = tuple[tuple[Version, ...], float]


def get_version_sort_key(version: str, timestamp: str) -> VersionSortKey:
    """Return a key that orders by SemVer precedence, then by the RFC 3339 `timestamp`.

    `v1.2` is read as 1.2.0. Any other version that is not SemVer precedes all that are.
    """
    parsed_versions: tuple[Version, ...] = ()
    time = 0.0
    with suppress(ValueError):
        parsed_versions = (Version.parse(version.removeprefix("v"), optional_minor_and_patch=True),)
    with suppress(MalformedRequest):
        time = parse_time(timestamp) if timestamp else 0.0
    return parsed_versions, time
