"""The catalogue search route, with the path and format that deployed hubs use."""

from firsthop.core.search import SEARCH_PATH, SearchQuery, SearchResults
from firsthop.web.http import ANY_ORIGIN, JSON, NO_STORE, Request, Response, Route
from firsthop.web.services import WebServices


def create_search_routes(services: WebServices) -> list[Route]:
    """Return the search route."""
    service, rate_limiter = services.search, services.search_rate_limiter

    async def search_catalogue(request: Request) -> Response:
        rate_limiter.consume_token(request.client)
        body = await service.search_entries_as_json(request.parse_query(SearchQuery))
        return 200, [("content-type", JSON), NO_STORE, ANY_ORIGIN], body

    summary = "Search or browse this index's entries and those of its admitted peers"
    return [Route("GET", SEARCH_PATH, search_catalogue, summary, query=SearchQuery, response=SearchResults)]
