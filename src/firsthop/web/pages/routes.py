"""Combines the routes of all pages."""

from firsthop.web.catalogue_access import CatalogueAccess
from firsthop.web.http import Request, Response, Route
from firsthop.web.pages import bindings, catalogue, console, lookup, peers, publishers, rendering
from firsthop.web.services import WebServices


def create_page_routes(services: WebServices, access: CatalogueAccess) -> list[Route]:
    """Return the routes of the static files, and of the pages of the enabled planes, under `access`."""
    renderer, settings = services.renderer, services.index.settings

    async def redirect_home(_: Request) -> Response:
        return renderer.build_redirect("/capabilities" if settings.catalogue else "/console")

    routes = [
        Route("GET", "/static/{version}/{name}", rendering.serve_static_file),
        *console.create_routes(services),
    ]
    if settings.resolution:
        routes += [
            *lookup.create_routes(services),
            *publishers.create_routes(services),
            *bindings.create_routes(services),
        ]
    else:
        routes.append(renderer.create_route("GET", "/", redirect_home))
    if settings.catalogue:
        routes += [
            *access.protect_pages(catalogue.create_routes(services), renderer.render_error),
            *peers.create_routes(services),
        ]
    return routes
