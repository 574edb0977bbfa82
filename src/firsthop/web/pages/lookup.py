"""The lookup page. Its form uses POST, to keep identities out of proxy logs and browser history."""

import msgspec

from firsthop.core.errors import NotFound, Problem, Reason, Unauthorized
from firsthop.core.targets import ResolveRequest, decode_stored_target
from firsthop.web.http import Request, Response, Route
from firsthop.web.pages.form_input import clean_pasted_text, list_other_spellings, parse_pasted_subject
from firsthop.web.services import WebServices


class _LookupForm(msgspec.Struct):
    identity: str = ""
    token: str = ""


def create_routes(services: WebServices) -> list[Route]:
    """Return the routes of the home page."""
    renderer, lookup = services.renderer, services.rate_limited_lookup

    async def show_form(_: Request) -> Response:
        return renderer.render_page("lookup", form=_LookupForm(), targets=[])

    async def look_up_identity(request: Request) -> Response:
        form = request.parse_form(_LookupForm)
        token = form.token.strip()
        try:
            if services.index.settings.resolve_token and not token:
                raise Unauthorized("the form has no token", reason=Reason.TOKEN_NEEDED, status=401)
            await lookup.require_token(request, token)
            subject = parse_pasted_subject(form.identity)
            entries = await lookup.find_entries(request, ResolveRequest(clean_pasted_text(form.identity)))
        except NotFound as problem:
            spellings = list_other_spellings(subject)
            return renderer.render_page("lookup", problem, form=form, subject=subject, spellings=spellings)
        except Problem as problem:
            return renderer.render_page("lookup", problem, form=form)
        return renderer.render_page(
            "lookup", form=form, targets=[decode_stored_target(entry) for entry in entries]
        )

    return [
        renderer.create_route("GET", "/", show_form),
        renderer.create_route("POST", "/", look_up_identity),
    ]
