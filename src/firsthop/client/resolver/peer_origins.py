"""Resolves a subject at the index from which a search match originates, which may be untrusted."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from cachetools import LRUCache

from firsthop.client.pins import BasePinStore, Pin
from firsthop.client.resolver.config import IndexConfig, Query, ResolverContext
from firsthop.client.resolver.registry_client import RegistryClient
from firsthop.client.resolver.registry_queries import RegistryQuerySet
from firsthop.client.resolver.resolution_builder import ResolutionEntry, add_revocation_check
from firsthop.client.resolver.revocation import RouteChecker
from firsthop.client.withdrawals import WithdrawalStore
from firsthop.core.errors import Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.statements import to_comparable_url, verify_statement
from firsthop.core.targets import Target

_MAX_CACHED_CLIENTS = 256


class _ReadOnlyPinStore(BasePinStore):
    """Enforces the pins in `store`, and adds none: the subject's proof authenticates a peer's answer."""

    def __init__(self, store: BasePinStore) -> None:
        self._store = store

    def get_pin(self, index_url: str) -> Pin | None:
        return self._store.get_pin(index_url)

    def update_pin(self, index_url: str, transform: Callable[[Pin | None], Pin]) -> Pin:
        return transform(self.get_pin(index_url))


class _ReadOnlyWithdrawalStore(WithdrawalStore):
    """Stores nothing, because an untrusted index could otherwise block any subject permanently."""

    def record_state(self, *_: object) -> None:
        pass


class PeerOrigins:
    """The registry clients of `Query.origin` values. `registries` are the configured ones."""

    def __init__(self, context: ResolverContext, registries: Sequence[RegistryClient]) -> None:
        self._context = context
        self._configured_clients = {registry.url: registry for registry in registries}
        self._untrusted_clients: LRUCache[str, RegistryClient] = LRUCache(_MAX_CACHED_CLIENTS)
        self._untrusted_context = replace(
            context,
            pins=_ReadOnlyPinStore(context.pins),
            withdrawals=_ReadOnlyWithdrawalStore(context.database),
        )

    def get_client(self, origin: str) -> RegistryClient:
        """Return the client of `origin`. Unless that is configured, it has no token and is guarded."""
        client = self._configured_clients.get(origin) or self._untrusted_clients.get(origin)
        if client is None:
            index = IndexConfig(origin, None, None, is_trusted=False)
            client = self._untrusted_clients[origin] = RegistryClient(index, self._untrusted_context)
        return client

    async def confirm_entry(self, query: Query, entry: ResolutionEntry, deadline: float) -> ResolutionEntry:
        """Return the `entry` from `query.origin`, if no configured index has withdrawn its target.

        Raises Unverifiable if the owner addressed the binding to another index, and otherwise as
        `RouteChecker.check_steps` does by `deadline` (event loop time).
        """
        resolution = entry.resolution
        urls = [resolution.target.target_url]
        if resolution.binding:
            urls.append(resolution.binding.target_url)
            if query.origin not in self._configured_clients:
                _require_addressed_to_origin(resolution.binding, resolution.source)
        if not query.subject.has_direct_path:
            return entry
        subject = query.subject.with_type(resolution.subject_type)
        steps = [(subject, url) for url in dict.fromkeys(map(to_comparable_url, urls))]
        registries = [client for url, client in self._configured_clients.items() if url != query.origin]
        queries = RegistryQuerySet(registries)
        try:
            check = await RouteChecker(self._context, query, queries, deadline).check_steps(registries, steps)
        finally:
            queries.close()
        return add_revocation_check(self._context, entry, check)


def _require_addressed_to_origin(binding: Target, origin: str) -> None:
    # Statements are public, so any index can sign a copy of one that was revoked at its own index.
    for token in filter(None, (binding.statement, binding.delegation)):
        if (index_url := verify_statement(token).statement.index) != origin:
            raise Unverifiable(
                f"{origin} returned a statement of {binding.subject} that is addressed to "
                f"{format_truncated_repr(index_url)}",
                reason=Reason.OTHER_INDEX,
            )
