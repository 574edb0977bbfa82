"""The client of one registry: loads its pinned key, looks up subjects and verifies replies."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import batched
from typing import Any

from msgspec.structs import replace

from firsthop.client.pins import get_or_pin_key
from firsthop.client.resolver.cache import CacheDependency, FeedTracker, SingleFlight
from firsthop.client.resolver.candidates import BindingCandidate, InactiveTarget, RegistryReply
from firsthop.client.resolver.config import IndexConfig, ResolverContext
from firsthop.client.resolver.failover import HostFailover
from firsthop.client.resolver.http import (
    RegistryHttpClient,
    parse_error_document,
    parse_error_response,
    parse_json_body,
    prefix_error,
)
from firsthop.client.resolver.rollback import RollbackGuard, SequenceGuard
from firsthop.client.resolver.unsigned_registries import (
    NandaV2Client,
    parse_unsigned_targets,
    select_unsigned_candidates,
)
from firsthop.client.resolver.verification import select_usable_candidates, verify_lookup_response
from firsthop.client.resolver.withdrawal_errors import (
    RouteStep,
    create_stored_withdrawal_error,
    create_withdrawal_error,
)
from firsthop.client.tracing import TraceSpan
from firsthop.core.errors import (
    ConfigurationError,
    NotFound,
    Problem,
    Reason,
    Revoked,
    Stale,
    Suspended,
    Unavailable,
    Unverifiable,
)
from firsthop.core.keys import PublicKey
from firsthop.core.limits import MINUTE
from firsthop.core.subjects import Subject
from firsthop.core.targets import MAX_CHECKED_TARGETS, CheckedTarget, Feed, ResolveRequest
from firsthop.descriptors.json_documents import as_dict
from firsthop.net.http import HttpResponse

_BINDING_ERRORS = (NotFound, Revoked, Suspended, Stale, Unverifiable)
"""Errors that report the state of a subject, as opposed to a failure of the request."""
_PIN_RELOAD_SECONDS = MINUTE
_NEVER = float("-inf")


class RegistryClient:
    """Looks up subjects at the registry `index`, signed or unsigned."""

    def __init__(self, index: IndexConfig, context: ResolverContext) -> None:
        self.url, self._configured_key, self._context = index.url, index.key, context
        self._failover = HostFailover(index, context)
        self._http, self._is_trusted = self._failover.index_host, index.is_trusted
        self._feed_tracker = FeedTracker(self._fetch_feed, context.limits, context.monotonic_clock)
        self._single_flight: SingleFlight[None] = SingleFlight()
        self._pin: PublicKey | None = None
        self._pin_loaded_at = _NEVER
        self._is_nanda_v2, self._has_revocation_check = False, True
        self._sequence_guard = SequenceGuard(context.limits.cache_entries)

    async def lookup_subject(
        self, subject: Subject, check_target: str | None = None, *, optional: bool = False
    ) -> RegistryReply:
        """Return the registry's reply for `subject`, which may carry an error such as NotFound or Revoked.

        With `check_target`, a signing index also reports whether that URL is withdrawn. `optional` is as in
        `ResolveRequest`. Raises Unverifiable or Stale if the response fails verification, and another
        Problem if the request fails.
        """
        subject_type = None if subject.bare else subject.type
        request = ResolveRequest(subject.name, subject_type, check_target=check_target, optional=optional)
        with TraceSpan("registry", self.url) as span, self._prefix_errors("lookup"):
            reply = await self._call_with_pin(partial(self._lookup_signed, subject, request))
            reply = replace(reply, signed=True) if reply else await self._lookup_unsigned(subject)
            span.outcome = reply.error.code if reply.error else "signed" if self._pin else "unsigned"
            return reply

    async def check_revocations(self, steps: Sequence[RouteStep]) -> CacheDependency | None:
        """Run the signed revocation check of `steps`, and store the result. None if the registry has none.

        Raises Revoked or Suspended for a withdrawn step, and otherwise as `lookup_subject` does.
        """
        with TraceSpan("revocation check", self.url), self._prefix_errors("revocation check"):
            result = await self._call_with_pin(partial(self._check_signed, steps))
        if isinstance(result, Problem):
            raise result
        return result

    @contextmanager
    def _prefix_errors(self, operation: str) -> Iterator[None]:
        try:
            yield
        except ConfigurationError:
            raise  # The fault is local.
        except (Unverifiable, Stale) as error:
            raise prefix_error(error, f"the response of {self.url} is rejected", index=self.url) from None
        except Problem as error:
            if self._pin is None:
                self._pin_loaded_at = _NEVER  # Retry discovery: it may be a signing index that was down.
            raise prefix_error(error, f"the {operation} at {self.url} failed", index=self.url) from None

    async def _call_with_pin[T](
        self, function: Callable[[PublicKey, RegistryHttpClient], Coroutine[Any, Any, T]]
    ) -> T | None:
        """Return `function(pin, host)` with failover, or None for an unsigned registry."""
        # Reload the pin periodically and after a key change: `firsthop pins accept` may have replaced it.
        if self._context.monotonic_clock() - self._pin_loaded_at >= _PIN_RELOAD_SECONDS:
            await self._single_flight.run(None, self._load_pinned_key)
        while pin := self._pin:
            try:
                await self._feed_tracker.initialize_position()
                return await self._failover.run_operation(partial(function, pin))
            except Unverifiable as error:
                if error.reason != Reason.KEY_CHANGED:
                    raise
                await self._load_pinned_key()
                if self._pin == pin:
                    raise self._add_key_change_remedy(error) from None
        return None

    async def _load_pinned_key(self) -> None:
        context = self._context
        pin = self._configured_key or context.pins.get_key(self.url)
        if pin is None:
            with TraceSpan("first contact", self.url) as span:
                try:
                    pin = await self._failover.run_operation(self._pin_advertised_key)
                    span.outcome = f"pinned {pin.base64}"
                except (NotFound, Unverifiable, Unavailable) as error:
                    # A registry without a discovery document may return any status or body for that path.
                    if isinstance(error, Unavailable) and error.reason != Reason.HTTP_STATUS:
                        raise
                    span.outcome = "no key"
        self._pin, self._pin_loaded_at = pin or self._pin, context.monotonic_clock()
        self._has_revocation_check = True  # Try again: the index may have been upgraded.

    async def _pin_advertised_key(self, http: RegistryHttpClient) -> PublicKey:
        fetcher, pins = self._context.fetcher, self._context.pins
        return await get_or_pin_key(
            fetcher, pins, self.url, None, http.headers, self._is_trusted, http.base_url
        )

    async def _fetch_feed(self, since: int | None) -> Feed | None:
        pin = self._pin
        assert pin
        return await self._failover.run_operation(lambda http: http.fetch_feed(since, pin))

    async def _check_signed(
        self, steps: Sequence[RouteStep], pin: PublicKey, http: RegistryHttpClient
    ) -> CacheDependency | Revoked | Suspended | None:
        if not self._has_revocation_check:
            return None
        dependency, withdrawal_error = self._feed_tracker.create_dependency(), None
        for batch in batched(steps, MAX_CHECKED_TARGETS, strict=False):
            targets = [CheckedTarget(subject.name, subject.type, url) for subject, url in batch]
            check = await http.post_revocation_check(pin, targets)
            if check is None:
                self._has_revocation_check = False
                return None
            for step, withdrawal in zip(batch, check.withdrawals, strict=True):
                self._context.withdrawals.record_state(self.url, check.position, *step, withdrawal)
                if withdrawal and not withdrawal_error:
                    withdrawal_error = create_withdrawal_error(step, self.url, withdrawal)
        return withdrawal_error or dependency

    async def _lookup_signed(
        self, subject: Subject, request: ResolveRequest, pin: PublicKey, http: RegistryHttpClient
    ) -> RegistryReply:
        dependency = self._feed_tracker.create_dependency()
        guard = RollbackGuard(self._context.database, pin.base64, subject)
        response = await http.post_lookup(request)
        if response.status != 200:
            reply = RegistryReply.from_error(self.url, dependency, _parse_binding_error(response))
            await self._record_inactive_targets(pin, http, guard, subject, reply.inactive_targets)
            return reply
        try:
            with http.record_key_change(response):
                candidates = verify_lookup_response(
                    response.body, self.url, pin, subject, self._context.limits
                )
        except NotFound as error:
            return RegistryReply.from_error(self.url, dependency, error)
        targets = [candidate.binding for candidate in candidates if candidate.binding]
        await guard.check_signed_targets(
            targets,
            partial(self._feed_tracker.get_known_revision, dependency),
            partial(http.fetch_status, pin),
        )
        try:
            usable_candidates = select_usable_candidates(candidates, self._context.clock())
        except _BINDING_ERRORS as error:
            return RegistryReply.from_error(self.url, dependency, error)
        for candidate in usable_candidates:
            if withdrawal_error := self._reconcile_stored_withdrawal(candidate):
                return RegistryReply.from_error(self.url, dependency, withdrawal_error)
        dependency = replace(dependency, binding_ids=tuple([target.id for target in targets]))
        return RegistryReply(self.url, dependency, usable_candidates)

    async def _record_inactive_targets(
        self,
        pin: PublicKey,
        http: RegistryHttpClient,
        guard: RollbackGuard,
        subject: Subject,
        targets: Sequence[InactiveTarget],
    ) -> None:
        """Fetch and store signed confirmation of the `targets` in an unsigned error, if it is available."""
        targets = targets[: self._context.limits.bindings_per_subject]
        targets = [target for target in targets if not guard.has_status(target.id, target.revision)]
        if not targets:
            return
        # The lookup's error is the result whether or not this succeeds.
        with suppress(Problem, TimeoutError):
            async with asyncio.timeout(self._context.fallback_timeout):
                if subject.has_direct_path:
                    typed_subject = subject.with_type(subject.type)
                    await self._check_signed(
                        [(typed_subject, target.target_url) for target in targets], pin, http
                    )
                for target in targets:
                    guard.record_status(await http.fetch_status(pin, target.id))

    def _reconcile_stored_withdrawal(self, candidate: BindingCandidate) -> Problem | None:
        """Delete a withdrawal that the active `candidate` lifts. Return the error if `candidate` is older."""
        withdrawals, step = self._context.withdrawals, (candidate.subject, candidate.pointer.target_url)
        if candidate.binding and candidate.subject.has_direct_path:
            for stored in withdrawals.list_withdrawals(*step):
                if stored.index_url == self.url:
                    if candidate.binding.revision <= stored.position:
                        return create_stored_withdrawal_error(step, stored)
                    withdrawals.record_state(self.url, candidate.binding.revision, *step, None)
        return None

    def _add_key_change_remedy(self, error: Unverifiable) -> Unverifiable:
        remedy = (
            "pass the new key as --index-key"
            if self._configured_key
            else f"run `firsthop pins accept {self.url}`"
        )
        detail = f"{error.detail}. If its operator confirms the change, {remedy}"
        return Unverifiable(detail, reason=error.reason, **error.members)

    async def _lookup_unsigned(self, subject: Subject) -> RegistryReply:
        context, dependency = self._context, self._feed_tracker.create_dependency()
        response = None if self._is_nanda_v2 else await self._post_unsigned_lookup(subject)
        if response and response.status != 200:
            return RegistryReply.from_error(self.url, dependency, _parse_binding_error(response))
        try:
            if response is None:
                candidate = await NandaV2Client(self.url, self._http, context).lookup_subject(subject)
                self._is_nanda_v2 = True
                return RegistryReply(self.url, dependency, (candidate,))
            targets = parse_unsigned_targets(parse_json_body(response), subject)
        except (NotFound, Suspended) as error:
            return RegistryReply.from_error(self.url, dependency, error)
        for target_subject, target in targets:
            if target.sequence is not None:
                self._sequence_guard.check_sequence(target_subject, target.target_type, target.sequence)
        try:
            ttl = context.limits.direct_cache
            candidates = select_unsigned_candidates(targets, self.url, context.clock(), ttl)
        except _BINDING_ERRORS as error:
            return RegistryReply.from_error(self.url, dependency, error)
        return RegistryReply(self.url, dependency, candidates)

    async def _post_unsigned_lookup(self, subject: Subject) -> HttpResponse | None:
        """Return the response to POST /resolve, or None if the registry has no such route."""
        # Other registries may require a subject type, so a bare x@y is tried as each type.
        for subject_type in ("agent-name", "email") if subject.bare else (subject.type,):
            response = await self._http.post_lookup(ResolveRequest(subject.name, subject_type))
            document = as_dict(parse_json_body(response))
            if response.status in (404, 405, 501) and not parse_error_document(response.status, document):
                return None
            if response.status != 404 and [] not in (document.get("targets"), document.get("entries")):
                break
        return response


def _parse_binding_error(response: HttpResponse) -> Problem:
    """Return the error in `response` if it is one of `_BINDING_ERRORS`, and raise it otherwise."""
    error = parse_error_response(response)
    if not isinstance(error, _BINDING_ERRORS):
        raise error
    return error
