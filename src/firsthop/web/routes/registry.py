"""Routes of the resolution plane: lookup, the change feed, binding status and statement submission."""

from functools import partial
from typing import Annotated

import msgspec

from firsthop.core.errors import Problem, RateLimited, Reason
from firsthop.core.statements import NonNegativeInteger, Submission
from firsthop.core.targets import (
    ENVELOPE_MEDIA_TYPE,
    REVOCATION_CHECK_PATH,
    BindingStatus,
    Envelope,
    Feed,
    ResolveRequest,
    RevocationCheckRequest,
    RevocationCheckResponse,
    encode_envelope,
)
from firsthop.web.checkpoint_exchange import add_checkpoint_exchange
from firsthop.web.http import ANY_ORIGIN, JSON, NO_STORE, Request, Response, Route, build_json_response
from firsthop.web.rate_limit import RateLimiter
from firsthop.web.services import WebServices

_ENVELOPE_HEADERS = [("content-type", ENVELOPE_MEDIA_TYPE), NO_STORE, ANY_ORIGIN]


class FeedQuery(msgspec.Struct):
    """The query of GET /feed."""

    since: (
        Annotated[NonNegativeInteger, msgspec.Meta(description="The position of the last feed read.")] | None
    ) = None


def create_resolution_routes(services: WebServices) -> list[Route]:
    """Return the routes of /resolve, /feed, /revocations and /revocation-check."""
    lookup, change_feed = services.rate_limited_lookup, services.change_feed
    check_limiter = RateLimiter(services.index.limits.revocation_checks_per_minute, "revocation checks")

    async def resolve_identity(request: Request) -> Response:
        return (
            200,
            _ENVELOPE_HEADERS,
            encode_envelope(await lookup.find_entries(request, request.parse_json(ResolveRequest))),
        )

    async def get_feed(request: Request) -> Response:
        since, position = request.parse_query(FeedQuery).since, await change_feed.get_position()
        status, body = 304, b""
        if not request.matches_etag(f'"{position}"'):
            status, (position, body) = 200, await change_feed.get_signed_feed(since)
        headers = [("etag", f'"{position}"'), ("access-control-expose-headers", "etag"), NO_STORE, ANY_ORIGIN]
        return status, [("content-type", JSON), *headers], body

    async def get_status(request: Request) -> Response:
        return (
            200,
            [("content-type", JSON), NO_STORE, ANY_ORIGIN],
            await change_feed.get_signed_status(request.path_parameters["id"]),
        )

    async def check_revocations(request: Request) -> Response:
        await lookup.apply_lookup_token(request, request.bearer_token)
        check_limiter.consume_token(request.client)
        check = request.parse_json(RevocationCheckRequest)
        body = await services.revocation_checker.get_signed_response(check)
        return 200, [("content-type", JSON), NO_STORE, ANY_ORIGIN], body

    create_route = partial(Route, authorize=lookup.authorize)
    return [
        create_route(
            "POST",
            "/resolve",
            resolve_identity,
            "Resolve an identity to its next hop.",
            body=ResolveRequest,
            response=Envelope,
            media_type=ENVELOPE_MEDIA_TYPE,
        ),
        create_route("GET", "/feed", get_feed, "List the changed bindings.", query=FeedQuery, response=Feed),
        create_route(
            "GET", "/revocations/{id}", get_status, "Get a binding's status.", response=BindingStatus
        ),
        Route(
            "POST",
            REVOCATION_CHECK_PATH,
            check_revocations,
            "Check whether URLs found by a direct path are withdrawn.",
            body=RevocationCheckRequest,
            response=RevocationCheckResponse,
            authorize=lookup.authorize_revocation_check if lookup.authorize else None,
        ),
    ]


def create_publishing_routes(services: WebServices) -> list[Route]:
    """Return the route of POST /statements."""
    index = services.index
    statement_limiter = RateLimiter(index.limits.statements_per_hour, "statements", "hour")
    # A lower limit, because a rejected statement can cause DNS and HTTP requests to a third party.
    error_limiter = RateLimiter(index.limits.refusals_per_minute, "refused statements")

    async def submit_statement(request: Request) -> Response:
        rate_limit_error = None
        try:
            error_limiter.check_limit(request.client)
            statement_limiter.consume_token(request.client)
        except RateLimited as error:
            rate_limit_error = error  # deferred, because withdrawals of a live binding are exempt
        try:
            submission = request.parse_json(Submission)
            return build_json_response(await services.registry.submit_statement(submission, rate_limit_error))
        except Problem as problem:
            if problem.reason == Reason.DATABASE:
                raise
            if rate_limit_error:
                raise rate_limit_error from None
            error_limiter.record_request(request.client)
            raise

    exchange_and_submit = add_checkpoint_exchange(services, submit_statement)

    async def submit_and_count_failures(request: Request) -> Response:
        try:
            return await exchange_and_submit(request)
        except Problem as problem:
            if problem.reason == Reason.DATABASE:
                services.request_metrics.record_failed_write()
            raise

    summary = "Publish, change, withdraw or query a binding, by a signed statement."
    return [
        Route(
            "POST",
            "/statements",
            submit_and_count_failures,
            summary,
            body=Submission,
            response=dict,
        )
    ]
