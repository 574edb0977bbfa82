"""Per-client rate limiting, with state in the memory of each worker."""

import ipaddress
import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Literal

from cachetools import LRUCache

from firsthop.core.errors import RateLimited
from firsthop.core.limits import HOUR, MINUTE

log = logging.getLogger(__name__)
_MAX_TRACKED_CLIENTS = 100_000
_LOOPBACK_PREFIXES = ("127.", "::/")
"""The prefixes of the rate-limit keys of loopback addresses."""


class RateLimiter:
    """Allows each client `limit` requests per `period`, in bursts of up to `limit` (GCRA).

    `description` is the plural noun for the counted requests in the error message.
    """

    def __init__(self, limit: int, description: str, period: Literal["minute", "hour"] = "minute") -> None:
        self._period_seconds = MINUTE if period == "minute" else HOUR
        self._emission_interval, self._error_message = (
            self._period_seconds / limit,
            f"over {limit} {description} per {period} from your address or token",
        )
        self._theoretical_arrival_time: LRUCache[str, float] = LRUCache(_MAX_TRACKED_CLIENTS)
        self._blocked_until: dict[str, float] = {}

    def check_limit(self, client: str) -> None:
        """Raise RateLimited if `client` has reached the limit."""
        if client in self._blocked_until:
            retry_after = self._blocked_until[client] - time.monotonic()
            if retry_after > 0:
                raise RateLimited(self._error_message, retryAfter=math.ceil(retry_after))
            del self._blocked_until[client]

    def check_reserve(self, client: str) -> None:
        """Raise RateLimited if one more request would leave `client` less than half of its burst."""
        backlog_seconds = max(self._theoretical_arrival_time.get(client, 0) - time.monotonic(), 0)
        excess_seconds = backlog_seconds + self._emission_interval - self._period_seconds / 2
        if excess_seconds > 0:
            detail = "optional requests may use only half of the rate limit"
            raise RateLimited(detail, retryAfter=math.ceil(excess_seconds))

    def record_request(self, client: str) -> None:
        """Count one request of `client` without checking the limit."""
        now = time.monotonic()
        arrival_time = self._theoretical_arrival_time[client] = (
            max(self._theoretical_arrival_time.get(client, now), now) + self._emission_interval
        )
        if arrival_time + self._emission_interval > now + self._period_seconds + 1e-6:
            if len(self._blocked_until) >= _MAX_TRACKED_CLIENTS:
                del self._blocked_until[next(iter(self._blocked_until))]
            self._blocked_until[client] = max(
                arrival_time + self._emission_interval - self._period_seconds, now + 1
            )

    def consume_token(self, client: str) -> None:
        """Count one request of `client`, or raise RateLimited if it has reached the limit."""
        self.check_limit(client)
        self.record_request(client)


def create_client_identifier(trusted_proxies: Sequence[str]) -> Callable[[Any], str]:
    """Return a function that maps an RSGI scope to the client's IPv4 address or IPv6 /64.

    X-Forwarded-For is read from right to left, up to the first address outside `trusted_proxies`.
    """
    networks = [ipaddress.ip_network(cidr, strict=False) for cidr in trusted_proxies]

    @lru_cache(maxsize=8192)
    def classify_address(text: str) -> tuple[str, bool]:
        host = (
            text.partition("]")[0].lstrip("[") if "]" in text or text.count(":") != 1 else text.split(":")[0]
        )
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return "unknown", False
        address = getattr(address, "ipv4_mapped", None) or address
        rate_limit_key = address if address.version == 4 else ipaddress.IPv6Network((int(address), 64), False)
        return str(rate_limit_key), any(address in network for network in networks)

    has_warned = False

    def identify_client(scope: Any) -> str:
        nonlocal has_warned
        client, is_proxy = classify_address(scope.client)
        if is_proxy:
            hops = ",".join(scope.headers.get_all("x-forwarded-for")).split(",")
            while is_proxy and hops and hops[-1]:
                client, is_proxy = classify_address(hops.pop().strip())
        elif not has_warned and client.startswith(_LOOPBACK_PREFIXES) and "x-forwarded-for" in scope.headers:
            has_warned = True
            log.warning(
                "ignoring X-Forwarded-For from a proxy on loopback, so all its clients share one rate "
                "limit: set --trusted-proxy %s",
                "::1" if ":" in client else client,
            )
        return client

    return identify_client
