"""Resolver configuration: the policy, the query, the configured indexes and the shared dependencies."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

import msgspec

from firsthop.client.descriptor_checks import Trust
from firsthop.client.home_database import HomeDatabase
from firsthop.client.pins import BasePinStore
from firsthop.client.withdrawals import WithdrawalStore
from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import Clock, format_truncated_repr
from firsthop.core.keys import PublicKey
from firsthop.core.limits import Limits
from firsthop.core.subjects import Subject
from firsthop.core.urls import normalize_index_url
from firsthop.net.http import Fetcher

PathStrategy = Literal["direct-first", "registry-first", "registry-only", "direct-only"]
PATH_STRATEGIES: tuple[PathStrategy, ...] = get_args(PathStrategy)

type PerIndex = str | Mapping[str, str] | None
"""A value for the only index, or a mapping from index URL to value."""

DEFAULT_CONCURRENCY = 32
"""The number of concurrent resolves in one `resolve_many` or `find_agents` call."""

type IndexReplicas = str | Iterable[str] | Mapping[str, str | Iterable[str]] | None
"""The replica URLs of the only index, or a mapping from index URL to replica URLs."""

_DEFAULT_TRUST = Trust()


class Policy(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True):
    """Which paths a resolve may take, and what it must verify.

    Args:
        paths: "direct-first", "registry-first", "registry-only" or "direct-only". The default is
            "direct-first", or "registry-first" with `fetch=False`, because direct paths fetch documents.
        recheck: Accept a registry's binding only if the subject's own proof authorizes its signing key.
        allow_unsigned: Accept responses from registries that do not sign. An index with a pinned key must
            always sign.
        trust: The trusted descriptor signers, and whether a signature is required.
        unsafe_fail_open: Return a direct result although a configured index did not respond to its
            revocation check. The result may be a revoked target. Stored withdrawals still apply.

    Raises:
        MalformedRequest: `paths` is none of the four values.
    """

    paths: PathStrategy | None = None
    recheck: bool = False
    allow_unsigned: bool = True
    trust: Trust = _DEFAULT_TRUST
    unsafe_fail_open: bool = False

    def __post_init__(self) -> None:
        if self.paths is not None and self.paths not in PATH_STRATEGIES:
            raise MalformedRequest(
                f"paths must be one of {', '.join(PATH_STRATEGIES)}, not {format_truncated_repr(self.paths)}"
            )


class Query(msgspec.Struct, frozen=True, cache_hash=True):
    """The canonical arguments of one `resolve` call. Also the cache key."""

    subject: Subject
    target_type: str | None
    fetch: bool
    policy: Policy
    origin: str | None = None
    """The URL of the index to query instead of the configured ones, for a search match from a peer."""

    @property
    def path_strategy(self) -> PathStrategy:
        """`policy.paths`, with its default applied."""
        return self.policy.paths or ("direct-first" if self.fetch else "registry-first")

    @property
    def domain(self) -> Subject | None:
        """The domain that has authority over the subject. None for an email address or a DID."""
        return self.subject.anchor if self.subject.has_direct_path else None


@dataclass(frozen=True)
class IndexConfig:
    """An index, with its optional public key, bearer token and replica URLs."""

    url: str
    key: PublicKey | None
    token: str | None = field(repr=False)
    catalogue_token: str | None = field(default=None, repr=False, kw_only=True)
    replicas: tuple[str, ...] = ()
    is_trusted: bool = True
    """False if a search result supplied `url`, which must then pass the address guard."""


@dataclass(frozen=True)
class ResolverContext:
    """The dependencies that the components of one resolver share."""

    fetcher: Fetcher
    pins: BasePinStore
    database: HomeDatabase
    withdrawals: WithdrawalStore
    limits: Limits
    clock: Clock
    monotonic_clock: Clock

    @property
    def fallback_timeout(self) -> float:
        """`limits.fallback_timeout`, capped so that most of `resolve_seconds` remains after one wait."""
        return min(self.limits.fallback_timeout, self.limits.resolve_seconds / 4)


def create_index_configs(
    index: str | Iterable[str] | None,
    key: PerIndex,
    token: PerIndex,
    replicas: IndexReplicas = None,
    catalogue_token: PerIndex = None,
) -> list[IndexConfig]:
    """Return the indexes in order, without duplicates. If `index` is None, read the environment.

    Raises MalformedRequest for an invalid URL or key, or for a key, token or replica that matches no index.
    """
    if index is None:
        index = os.environ.get("FIRSTHOP_INDEX", "").split()
        key = key or parse_per_index_values(os.environ.get("FIRSTHOP_INDEX_KEY", "").split())
        token = token or parse_per_index_values(os.environ.get("FIRSTHOP_INDEX_TOKEN", "").split())
        catalogue_token = catalogue_token or parse_per_index_values(
            os.environ.get("FIRSTHOP_INDEX_CATALOGUE_TOKEN", "").split()
        )
        replicas = replicas or parse_replica_arguments(os.environ.get("FIRSTHOP_INDEX_REPLICA", "").split())
    urls = list(dict.fromkeys(map(normalize_index_url, [index] if isinstance(index, str) else index)))
    keys, tokens = _map_values_by_url(key, urls, "key"), _map_values_by_url(token, urls, "token")
    catalogue_tokens = tokens | _map_values_by_url(catalogue_token, urls, "catalogue token")
    replicas_by_url = _map_replicas_by_url(replicas, urls)
    return [
        IndexConfig(
            url,
            PublicKey.parse(keys[url]) if url in keys else None,
            tokens.get(url),
            replicas_by_url.get(url, ()),
            catalogue_token=catalogue_tokens.get(url),
        )
        for url in urls
    ]


def parse_per_index_values(arguments: Iterable[str]) -> PerIndex:
    """Parse one VALUE, or any number of URL=VALUE `arguments`. Raises MalformedRequest."""
    arguments = list(arguments)
    if all("://" in argument.partition("=")[0] and "=" in argument for argument in arguments):
        return dict(argument.split("=", 1) for argument in arguments)
    if len(arguments) > 1:
        raise MalformedRequest("with several index keys or tokens, write each as URL=VALUE")
    return arguments[0]


def parse_replica_arguments(arguments: Iterable[str]) -> IndexReplicas:
    """Parse `arguments` that are all REPLICA_URL, or all INDEX_URL=REPLICA_URL. Raises MalformedRequest."""
    arguments = list(arguments)
    if not any("=" in argument for argument in arguments):
        return arguments
    replicas_by_url: dict[str, list[str]] = {}
    for index_url, separator, replica_url in (argument.partition("=") for argument in arguments):
        if not separator:
            raise MalformedRequest(f"write the replica {index_url} as INDEX_URL=REPLICA_URL, like the others")
        replicas_by_url.setdefault(normalize_index_url(index_url), []).append(replica_url)
    return replicas_by_url


def _map_replicas_by_url(replicas: IndexReplicas, urls: list[str]) -> dict[str, tuple[str, ...]]:
    if not replicas:
        return {}
    if not isinstance(replicas, Mapping):
        if len(urls) != 1:
            raise MalformedRequest(
                f"replicas were given for {len(urls)} indexes: specify their index "
                "as INDEX_URL=REPLICA_URL, or in Python as {url: [replica_url]}"
            )
        replicas = {urls[0]: replicas}
    replicas_by_url = {}
    for index_url, values in replicas.items():
        if (url := normalize_index_url(index_url)) not in urls:
            raise MalformedRequest(
                f"a replica was given for {url}, which is not among the configured indexes"
            )
        replica_urls = dict.fromkeys(
            map(normalize_index_url, [values] if isinstance(values, str) else values)
        )
        replicas_by_url[url] = tuple(replica_url for replica_url in replica_urls if replica_url != url)
    return replicas_by_url


def _map_values_by_url(values: PerIndex, urls: list[str], label: str) -> dict[str, str]:
    if not values:
        return {}
    if isinstance(values, str):
        if len(urls) != 1:
            raise MalformedRequest(
                f"one index {label} was given for {len(urls)} indexes: specify its index "
                "as URL=VALUE, or in Python as {url: value}"
            )
        return {urls[0]: values.strip()}
    values_by_url = {normalize_index_url(url): value.strip() for url, value in values.items()}
    if unknown_urls := values_by_url.keys() - set(urls):
        raise MalformedRequest(
            f"an index {label} was given for {min(unknown_urls)}, which is not among the configured indexes"
        )
    return values_by_url
