"""The console's listings page: the review queue, with decisions for one subject or a whole domain."""

import asyncio
from typing import Literal

import msgspec
from cachetools import TTLCache

from firsthop.core.errors import MalformedRequest, NotFound, Problem, Stale, Unavailable
from firsthop.core.subjects import parse_subject
from firsthop.core.targets import Target
from firsthop.index.listings import queue
from firsthop.index.listings.entries import ListingContent
from firsthop.index.listings.review import get_domain_state
from firsthop.store.database import Connection
from firsthop.web.http import Request, Response, Route
from firsthop.web.pages.auth import STATE_CHANGED_MESSAGE
from firsthop.web.pages.parameters import Offset, parse_page_query
from firsthop.web.pages.sessions import Message, Session
from firsthop.web.services import WebServices

_PATH = "/console/listings"
_PAGE_SIZE = 10
_PREVIEW_TIMEOUT_SECONDS = 5
_PREVIEW_LIFETIME_SECONDS = 60
_RESERVATION_RETRY_SECONDS = 0.2


class _QueueQuery(msgspec.Struct):
    review: queue.ReviewFilter = "queued"
    domain: str = ""
    offset: Offset = 0


class _DecisionForm(_QueueQuery):
    """A decision on `subject` or, if that is empty, on `domain`."""

    action: Literal["approve", "reject"] = "approve"
    subject: str = ""
    target_url: str = ""
    reason: str = ""
    state: str = ""


class _QueuePages:
    def __init__(self, services: WebServices) -> None:
        self._services = services
        # Each decision reloads the page, which would otherwise fetch every descriptor on it again.
        self._previews: TTLCache[str, ListingContent | str] = TTLCache(
            4 * _PAGE_SIZE, _PREVIEW_LIFETIME_SECONDS
        )

    async def show_queue(self, request: Request, session: Session) -> Response:
        query = parse_page_query(request, _QueueQuery)
        try:
            query.domain = query.domain and parse_subject(query.domain, "domain").name
        except MalformedRequest as problem:
            return await self._render_page(session, _QueueQuery(query.review), None, problem)
        return await self._render_page(session, query)

    async def apply_decision(self, request: Request, session: Session) -> Response:
        form = request.parse_form(_DecisionForm)
        try:
            message = await (self._decide_subject(form) if form.subject else self._decide_domain(form))
        except Stale:
            message = STATE_CHANGED_MESSAGE
        except (MalformedRequest, NotFound) as problem:
            return await self._render_page(session, form, form, problem)
        return self._services.console_auth.build_redirect(
            message, _PATH, review=form.review, domain=form.domain, offset=form.offset
        )

    async def _decide_subject(self, form: _DecisionForm) -> Message:
        review, subject = self._services.listing_review, parse_subject(form.subject)
        try:
            if form.action == "approve":
                await review.approve_subject(subject, form.target_url, shown_state=form.state)
                return Message(f"The listing of {subject.name} is approved.")
            await review.reject_subject(subject, form.reason, shown_state=form.state)
        except NotFound:  # The publisher has ended the listing, or changed its URL.
            return STATE_CHANGED_MESSAGE
        return Message(f"The listing of {subject.name} is rejected.")

    async def _decide_domain(self, form: _DecisionForm) -> Message:
        review = self._services.listing_review
        if form.action == "reject":
            await review.reject_domain(form.domain, form.reason, shown_state=form.state)
            return Message(f"Listings under {form.domain} are rejected, now and in future.")
        summaries = await review.approve_domain(form.domain, shown_state=form.state)
        text = f"Listings by the present owner of {form.domain} are approved, now and in future."
        if other_count := sum(summary.review in ("queued", "rejected") for summary in summaries):
            return Message(f"{text} That does not cover {other_count:,} of those under it.", "warning")
        return Message(text)

    async def _render_page(
        self,
        session: Session,
        query: _QueueQuery,
        invalid_form: _DecisionForm | None = None,
        problem: Problem | None = None,
    ) -> Response:
        index = self._services.index

        def read_page(connection: Connection) -> tuple[list[queue.QueueItem], dict[str, object]]:
            groups, now = queue.group_by_review(connection, query.domain or None), index.clock()
            listings = groups[query.review]
            offset = min(query.offset, max(len(listings) - 1, 0) // _PAGE_SIZE * _PAGE_SIZE)
            return queue.load_queue_items(connection, listings[offset : offset + _PAGE_SIZE], now), {
                "offset": offset,
                "counts": {review: len(group) for review, group in groups.items()},
                "domain_state": query.domain and get_domain_state(connection, query.domain, now),
            }

        items, context = await index.db.run_read_transaction(read_page)
        previews = await asyncio.gather(*map(self._load_preview, items))
        return self._services.renderer.render_page(
            "listing_queue",
            problem,
            session=session,
            query=query,
            invalid_form=invalid_form,
            page_size=_PAGE_SIZE,
            rows=list(zip(items, previews, strict=True)),
            decisions=await self._services.listing_review.list_domain_decisions(),
            **context,
        )

    async def _load_preview(self, item: queue.QueueItem) -> ListingContent | str | None:
        """Return the entries of `item` or the error's detail, or None if its binding is not active."""
        if item.target is None or item.target.status != "active":
            return None
        if (preview := self._previews.get(item.target.id)) is None:
            try:
                preview = await self._fetch_content(item.target)
            except Problem as problem:
                preview = problem.detail
            self._previews[item.target.id] = preview
        return preview

    async def _fetch_content(self, target: Target) -> ListingContent:
        reader, url = self._services.descriptor_reader, target.target_url
        subject = parse_subject(target.subject, target.subject_type)
        try:
            async with asyncio.timeout(_PREVIEW_TIMEOUT_SECONDS):
                while not reader.reserve_request(url):
                    await asyncio.sleep(_RESERVATION_RETRY_SECONDS)
                fetched = await reader.fetch_descriptor(
                    subject, url, target.target_type, target.target_digest
                )
        except TimeoutError:
            raise Unavailable(f"{url} did not respond within {_PREVIEW_TIMEOUT_SECONDS} seconds") from None
        assert fetched
        return fetched.content


def create_routes(services: WebServices) -> list[Route]:
    """Return the routes of /console/listings."""
    auth, pages = services.console_auth, _QueuePages(services)
    return [
        auth.create_route("GET", _PATH, pages.show_queue),
        auth.create_route("POST", _PATH, pages.apply_decision),
    ]
