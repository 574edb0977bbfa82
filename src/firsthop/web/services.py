"""Constructs the state that the routes and pages of one worker share."""

from functools import cached_property
from typing import TYPE_CHECKING

from firsthop.index.catalogue.response_cache import CatalogueResponseCache
from firsthop.index.context import Index
from firsthop.index.registry.feed import ChangeFeed
from firsthop.index.registry.lookup import BindingLookup
from firsthop.index.registry.revocation_check import RevocationChecker
from firsthop.index.services import Services
from firsthop.web.lookup import RateLimitedLookup
from firsthop.web.metrics import RequestMetrics
from firsthop.web.pages.auth import ConsoleAuth
from firsthop.web.pages.rendering import PageRenderer
from firsthop.web.pages.sessions import SessionManager
from firsthop.web.rate_limit import RateLimiter

if TYPE_CHECKING:
    from firsthop.index.replica import ReplicaIndex


class WebServices(Services):
    """The services of an index and those of one HTTP worker, each constructed on first access."""

    @cached_property
    def replica(self) -> ReplicaIndex | None:
        """The index as read from the standby, or None without `settings.replica_database`."""
        if not self.index.settings.replica_database:
            return None
        from firsthop.index.replica import ReplicaIndex  # Importing psycopg is slow.

        return ReplicaIndex(self.index, self.index.settings.replica_database)

    @property
    def read_index(self) -> Index:
        """The index for reads that a standby may serve."""
        return self.replica or self.index

    @cached_property
    def lookup(self) -> BindingLookup:
        """Exact lookup of bindings in `read_index`."""
        return BindingLookup(self.read_index)

    @cached_property
    def revocation_checker(self) -> RevocationChecker:
        """The signed revocation check, from `read_index`."""
        return RevocationChecker(self.read_index)

    @cached_property
    def change_feed(self) -> ChangeFeed:
        """The feed of changed bindings in `read_index`."""
        return ChangeFeed(self.read_index)

    @cached_property
    def catalogue_cache(self) -> CatalogueResponseCache:
        """The cache of encoded catalogue responses, filled from `read_index`."""
        return CatalogueResponseCache(self.index, self.read_index)

    @cached_property
    def request_metrics(self) -> RequestMetrics:
        """This worker's request counters."""
        return RequestMetrics(self.index)

    @cached_property
    def renderer(self) -> PageRenderer:
        """The renderer of HTML pages."""
        return PageRenderer(self.index)

    @cached_property
    def console_auth(self) -> ConsoleAuth:
        """The session and CSRF checks of the console."""
        sessions = SessionManager(self.index, self.renderer, self.operator_tokens)
        return ConsoleAuth(self.renderer, sessions, self.operator_tokens)

    @cached_property
    def rate_limited_lookup(self) -> RateLimitedLookup:
        """Binding lookup, with one miss limit for the API and the pages."""
        return RateLimitedLookup(self.index, self.lookup, self.operator_tokens)

    @cached_property
    def search_rate_limiter(self) -> RateLimiter:
        """One search limit for the API and the pages."""
        return RateLimiter(self.index.limits.searches_per_minute, "searches")

    async def measure_replica_lag(self) -> float | None:
        """Return the standby's lag in seconds, infinity if it is unknown, or None if there is no standby."""
        return await self.replica.db.measure_lag() if self.replica else None

    async def aclose(self) -> None:
        """Close the services and both databases."""
        await super().aclose()
        if self.replica:
            await self.replica.db.aclose()
