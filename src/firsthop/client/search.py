"""Client for the catalogue search of a firsthop index or a deployed hub."""

from typing import Self
from urllib.parse import urlencode

import msgspec

from firsthop.client.discovery import create_status_error
from firsthop.client.sync import SyncClient, create_sync_method
from firsthop.core.errors import NotFound, Problem, Reason, Unavailable, parse_problem_body
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.core.search import (
    ANY_ORIGIN,
    LOCAL_ORIGIN,
    SEARCH_PATH,
    SearchMatch,
    SearchQuery,
    SearchResults,
)
from firsthop.core.urls import normalize_index_url
from firsthop.net.http import Fetcher, HttpResponse
from firsthop.net.policy import NetworkPolicy

_DEFAULT_POLICY = NetworkPolicy()


async def search_index(
    fetcher: Fetcher,
    index: str,
    query: SearchQuery,
    limits: Limits = DEFAULT_LIMITS,
    token: str | None = None,
) -> SearchResults:
    """Send `query` to `index`, with the bearer `token` if given, and raise as `AsyncSearcher.search` does.

    `index` may be a private address, so it must come from the user's configuration.
    """
    base_url, query = normalize_index_url(index), query.to_normalized(limits)
    parameters = {name: value for name, value in msgspec.structs.asdict(query).items() if value is not None}
    # Deployed hubs do not define these two, so they are sent only when set.
    del parameters["protocol"], parameters["listed"]
    parameters |= ({"protocol": query.protocol} if query.protocol else {}) | (
        {"listed": "true"} if query.listed else {}
    )
    response = await fetcher.request(
        f"{base_url}{SEARCH_PATH}?{urlencode(parameters)}",
        headers={"Authorization": f"Bearer {token}"} if token else None,
        max_bytes=limits.answer_bytes + query.limit * limits.entry_bytes,
        timeout_seconds=limits.fetch_seconds + limits.search_wait,
        trusted_origin=base_url,
    )
    if response.status != 200:
        raise _parse_error_response(response)
    try:
        results = msgspec.json.decode(response.body, type=SearchResults)
    except (ValueError, RecursionError) as error:
        raise Unavailable(
            f"{base_url} did not answer with search results: {error}", reason=Reason.BAD_REPLY
        ) from None
    # A server ignores a filter that it does not know.
    results.matches = [match for match in results.matches if _passes_filters(match, query)]
    for match in results.matches:
        match.origin = match.origin or (
            base_url if match.source_hub in (None, LOCAL_ORIGIN) else str(match.source_hub)
        )
    return results


def _passes_filters(match: SearchMatch, query: SearchQuery) -> bool:
    return query.protocol in ("", (match.protocol or "").lower()) and bool(match.subject or not query.listed)


def _parse_error_response(response: HttpResponse) -> Problem:
    url = response.url.partition("?")[0]
    if response.status == 404:
        return NotFound(f"there is no catalogue search at {url}", reason=Reason.NO_SEARCH)
    return parse_problem_body(response.body, response.status) or create_status_error(url, response)


class AsyncSearcher:
    """Searches one index's catalogue. Results are unsigned, and authenticated only by TLS.

    Args:
        index: The index's base URL.
        token: The token of a private catalogue.
        network: DNS, TLS and private-address settings.
        limits: Size limits and timeouts.

    Raises:
        MalformedRequest: `index` is invalid.
    """

    def __init__(
        self,
        index: str,
        *,
        token: str | None = None,
        network: NetworkPolicy = _DEFAULT_POLICY,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        self._index, self._token, self._limits = normalize_index_url(index), token, limits
        self._fetcher = Fetcher(network, limits)

    async def search(
        self,
        text: str = "",
        *,
        origin: str = ANY_ORIGIN,
        budget: float | None = None,
        limit: int = 20,
        offset: int = 0,
        protocol: str | None = None,
        listed: bool = False,
    ) -> SearchResults:
        """Return one page of matching entries, best first.

        Args:
            text: A sentence, keywords or a name. Empty text matches all entries.
            origin: "any", "local", or the URL of the index whose entries to search.
            budget: The maximum price of one call, in USD.
            limit: The page size.
            offset: The number of matches to skip.
            protocol: Match only entries of this protocol, such as "a2a" or "mcp".
            listed: Match only entries that a publisher listed, which have a `subject`.

        Raises:
            MalformedRequest: An argument is invalid.
            NotFound: The host has no catalogue search.
            Unauthorized: The catalogue is private, and `token` is missing or wrong.
            RateLimited: The index's rate limit was exceeded.
            Unavailable: The request failed, or the response is invalid.
        """
        query = SearchQuery(text, origin, budget, limit, offset, protocol or "", listed)
        return await search_index(self._fetcher, self._index, query, self._limits, self._token)

    async def aclose(self) -> None:
        """Close the HTTP connections."""
        await self._fetcher.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class Searcher(SyncClient[AsyncSearcher]):
    """Synchronous `AsyncSearcher`, with the same arguments and methods."""

    def __init__(
        self,
        index: str,
        *,
        token: str | None = None,
        network: NetworkPolicy = _DEFAULT_POLICY,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        super().__init__(AsyncSearcher(index, token=token, network=network, limits=limits))

    search = create_sync_method(AsyncSearcher.search)
