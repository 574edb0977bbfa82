"""The publisher pages. The scripts of /publish, /manage and /recover sign statements for /statements."""

from firsthop.index.registry import email_renewal
from firsthop.web.http import Request, Response, Route
from firsthop.web.pages import publish_check
from firsthop.web.services import WebServices


def create_routes(services: WebServices) -> list[Route]:
    """Return the routes of /publish, /manage, /recover and the renewal links in reminder emails."""
    renderer = services.renderer

    async def show_publish_page(_: Request) -> Response:
        return renderer.render_page("publish")

    async def show_manage_page(_: Request) -> Response:
        return renderer.render_page("manage")

    async def show_recover_page(_: Request) -> Response:
        return renderer.render_page("recover")

    async def show_renewal_form(request: Request) -> Response:
        link_state = await email_renewal.get_link_state(services.index, request.path_parameters["token"])
        return renderer.render_page("renew", targets=link_state.targets, renewed=link_state.is_used)

    async def renew_bindings(request: Request) -> Response:
        token = request.path_parameters["token"]
        await email_renewal.renew_by_token(services.writer, token)
        return renderer.build_redirect(f"/renew/{token}")

    return [
        renderer.create_route("GET", "/publish", show_publish_page),
        renderer.create_route("GET", "/manage", show_manage_page),
        renderer.create_route("GET", "/recover", show_recover_page),
        publish_check.create_route(services),
        renderer.create_route("GET", "/renew/{token}", show_renewal_form),
        renderer.create_route("POST", "/renew/{token}", renew_bindings),
    ]
