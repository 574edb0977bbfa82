"""The console's sources page: the URL sources and the mirrors, each with its last result."""

from typing import NamedTuple

from firsthop.index.catalogue.sources import SourceStatus, list_source_statuses
from firsthop.index.mirrors.manager import MirrorStatus
from firsthop.web.http import Request, Response, Route
from firsthop.web.pages.sessions import Session
from firsthop.web.services import WebServices


class SourceOverview(NamedTuple):
    """The URL sources and the mirrors of an index. In each list, the failing ones are first."""

    sources: list[SourceStatus]
    mirrors: list[MirrorStatus]

    @property
    def failing_count(self) -> int:
        """The number of sources and mirrors whose last run failed."""
        return sum(bool(status.error) for statuses in self for status in statuses)


async def load_source_overview(services: WebServices) -> SourceOverview:
    """Return the sources and mirrors of the index of `services`."""
    sources = await services.index.db.run_read_transaction(list_source_statuses)
    return SourceOverview(
        sorted(sources, key=lambda source: not source.error),
        sorted(await services.mirrors.list_statuses(), key=lambda mirror: not mirror.error),
    )


def create_routes(services: WebServices) -> list[Route]:
    """Return the route of /console/sources."""

    async def show_sources(_: Request, session: Session) -> Response:
        overview = await load_source_overview(services)
        return services.renderer.render_page("sources", session=session, overview=overview)

    return [services.console_auth.create_route("GET", "/console/sources", show_sources)]
