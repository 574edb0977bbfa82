"""All configurable sizes, counts, rates and durations."""

from collections.abc import Iterable
from typing import Any

import msgspec

from firsthop.core.errors import ConfigurationError

KB, MB = 1024, 1024 * 1024
MINUTE, HOUR, DAY = 60, 3600, 86400

_RENAMED_LIMITS = {"patience": "fallback_timeout"}


def reject_renamed_limits(names: Iterable[str]) -> None:
    """Raise ConfigurationError, giving the new name, if `names` includes the former name of a limit."""
    for name in names:
        if new_name := _RENAMED_LIMITS.get(name):
            raise ConfigurationError(f"the limit {name} was renamed; use {new_name}")


class _LimitsMeta(msgspec.StructMeta):
    # A Struct cannot define __init__, so its keyword arguments are checked here.
    def __call__(cls, *arguments: Any, **values: Any) -> Any:
        reject_renamed_limits(values)
        return super().__call__(*arguments, **values)


class Limits(msgspec.Struct, metaclass=_LimitsMeta, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Limits of the server and the clients. Sizes are in bytes and durations in seconds.

    Each field is a keyword argument, and a key for `--limit`. docs/limits.md describes them.

    Raises:
        ConfigurationError: A keyword is the former name of a limit.
        TypeError: A keyword is unknown.
    """

    # Requests to the index
    request_bytes: int = 64 * KB
    admin_request_bytes: int = 64 * MB
    request_body_seconds: float = 20
    misses_per_minute: int = 1200
    revocation_checks_per_minute: int = 120_000
    statements_per_hour: int = 60_000
    refusals_per_minute: int = 1200
    announcements_per_minute: int = 1200
    searches_per_minute: int = 120_000
    sign_ins_per_minute: int = 10
    previews_per_minute: int = 30

    # Outbound requests
    fetch_seconds: float = 10
    catalogue_fetch_seconds: float = 120
    dns_seconds: float = 4
    mail_seconds: float = 20
    proof_bytes: int = 64 * KB
    discovery_bytes: int = 1 * MB
    answer_bytes: int = 1 * MB
    report_bytes: int = 512 * MB
    statement_seconds: float = 60
    descriptor_bytes: int = 4 * MB
    catalogue_bytes: int = 1024 * MB
    json_depth: int = 64

    # Bindings
    bindings_per_subject: int = 10
    subjects_per_domain: int = 100_000
    quota_window: int = 7 * DAY
    claims_per_key: int = 1000
    statement_skew: int = 1 * HOUR
    query_skew: int = 5 * MINUTE
    default_ttl: int = 1 * HOUR
    longest_ttl: int = 7 * DAY
    feed_changes: int = 5000
    import_array_bytes: int = 256 * MB
    import_line_bytes: int = 1 * MB

    # Evidence
    proof_reuse: int = 10
    proof_recheck: int = 1 * DAY
    proof_retry: int = 5 * MINUTE
    missing_proof_grace: int = 1 * DAY
    proof_lifetime: int = 7 * DAY
    email_lifetime: int = 365 * DAY
    key_lifetime: int = 365 * DAY
    attestation_lifetime: int = 365 * DAY
    token_lifetime: int = 90 * DAY
    claim_lifetime: int = 7 * DAY
    renewal_notice: int = 30 * DAY
    mail_code_lifetime: int = 30 * MINUTE
    mail_code_tries: int = 5
    mails_per_address_per_hour: int = 5
    issuer_cache: int = 10 * MINUTE
    token_leeway: int = 30

    # Resolver
    resolve_seconds: float = 10
    fallback_timeout: float = 2
    cache_entries: int = 10_000
    feed_silence: float = 1
    direct_cache: int = 1 * MINUTE
    catalog_depth: int = 4
    catalog_fetches: int = 32

    # Catalogue and federation
    catalogue_entries: int = 2_000_000
    entry_bytes: int = 1 * MB
    catalogue_max_age: int = 7 * DAY
    catalogue_max_ahead: int = 1 * HOUR
    catalogue_resign: int = 12 * HOUR
    source_pages: int = 1000
    mirror_versions: int = 1_000_000
    mirror_full_walk: int = 7 * DAY
    peer_catalogue_bytes: int = 128 * MB
    peer_catalogue_entries: int = 250_000
    crawl_interval: int = 1 * HOUR
    crawl_depth: int = 3
    crawl_concurrency: int = 8
    peers_per_cycle: int = 1000
    pending_peers: int = 2000
    crawlers_recorded: int = 2000
    preview_entries: int = 25
    peer_entry_lifetime: int = 48 * HOUR

    # Listings
    listings_per_domain: int = 100
    queued_listings_per_domain: int = 2000
    queued_listings: int = 100_000
    entries_per_listing: int = 100
    listing_fetches_per_second: int = 20
    listing_refresh: int = 1 * DAY
    listing_retry: int = 1 * MINUTE
    listing_lifetime: int = 7 * DAY

    # Search
    query_characters: int = 7000
    search_page: int = 100
    search_depth: int = 1000
    search_wait: float = 5
    searches_waiting: int = 1000

    # Operation
    database_connections: int = 8
    database_seconds: float = 2
    write_wait_seconds: float = 30
    job_lease: float = 15
    witness_interval: float = 10
    witness_refresh: int = 10 * MINUTE
    session_lifetime: int = 12 * HOUR


DEFAULT_LIMITS = Limits()
