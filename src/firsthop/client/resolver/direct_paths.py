"""The paths that need no index (DNS-AID and well-known URLs), run concurrently and selected by priority."""

import asyncio
from collections.abc import Sequence
from typing import Any

from firsthop.client import dns_aid
from firsthop.client.descriptor_checks import Finding
from firsthop.client.resolver.cache import cancel_task
from firsthop.client.resolver.config import Query, ResolverContext
from firsthop.client.resolver.results import PathResult, Pointer
from firsthop.client.resolver.traversal import DnsTraversal, TargetUnavailable, WebTraversal
from firsthop.client.tracing import TraceSpan
from firsthop.core.errors import NotFound, RateLimited, Reason, Unauthorized, Unavailable
from firsthop.core.statements import DNS_AID_MEDIA_TYPE
from firsthop.core.subjects import Subject

INCONCLUSIVE_ERRORS = (NotFound, Unavailable, Unauthorized, RateLimited)
"""The errors of a registry lookup after which a direct path may still resolve the subject."""

_PATH_ERRORS = (NotFound, Unavailable)
"""The errors of a direct path after which the next path is used."""
_CATALOG_FILES = ("ard.json", "ai-catalog.json")
_CARD_FILES = ("agent-card.json", "agent.json")
_TXT_SUFFIX = "?type=TXT"


async def resolve_direct_paths(
    context: ResolverContext,
    query: Query,
    domain: Subject,
    *,
    fallback: asyncio.Task[Any] | None,
    timeout: float,
    deadline: float,
) -> PathResult:
    """Run every direct path under `domain`, and return the highest-priority result.

    For `timeout` seconds, a pending path blocks those of lower priority. After that, a completed path or a
    conclusive `fallback` ends the wait. `deadline`, in event loop time, always ends it.

    Raises NotFound if every path is absent, Unavailable if one is down or pending, or the error of a failed
    check, such as Unverifiable.
    """
    loop = asyncio.get_running_loop()
    timeout_at = min(loop.time() + timeout, deadline)
    with TraceSpan("direct", domain.name):
        sources = _list_sources(query, domain)
        tasks = [asyncio.create_task(_follow_source(context, query, domain, source)) for source in sources]
        try:
            while True:
                now = loop.time()
                is_timed_out = now >= timeout_at
                for source, task in zip(sources, tasks, strict=True):
                    if _is_conclusive(task, _PATH_ERRORS):
                        result = task.result()
                        if source.rpartition("/")[2] in _CARD_FILES and query.target_type is None:
                            result.alternatives = await _find_catalog(sources, tasks, timeout_at - now)
                        return result
                    if not (task.done() or is_timed_out):
                        break
                pending = [task for task in tasks if not task.done()]
                can_fall_back = is_timed_out and fallback and _is_conclusive(fallback, INCONCLUSIVE_ERRORS)
                if not pending or can_fall_back or now >= deadline:
                    raise _select_error(tasks)
                if fallback and not fallback.done():
                    pending.append(fallback)
                wait_seconds = (deadline if is_timed_out else timeout_at) - now
                await asyncio.wait(pending, timeout=wait_seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                cancel_task(task)


async def _find_catalog(
    sources: list[str], tasks: list[asyncio.Task[PathResult]], timeout: float
) -> tuple[Pointer, ...]:
    """Return the pointer to the domain's well-known catalog, if one responds within `timeout` seconds."""
    catalog_tasks = [
        task
        for source, task in zip(sources, tasks, strict=True)
        if source.rpartition("/")[2] in _CATALOG_FILES
    ]
    await asyncio.wait(catalog_tasks, timeout=max(timeout, 0))
    return tuple(task.result().target for task in catalog_tasks if task.done() and not task.exception())[:1]


def _list_sources(query: Query, domain: Subject) -> list[str]:
    """Return the URLs and dns: URIs at which the subject may be published, highest priority first."""
    subject = query.subject
    record_names = dns_aid.get_agent_record_names(subject, domain.name)
    index_uri = f"dns:_index._agents.{domain}"
    # A domain's well-known card does not identify a named agent, so it applies only to the domain.
    card_urls = [f"https://{domain}/.well-known/{name}" for name in _CARD_FILES if subject == domain]
    catalog_sources = [index_uri, *(f"https://{domain}/.well-known/{name}" for name in _CATALOG_FILES)]
    return [
        *(f"dns:{name}" for name in record_names),
        # Without a target type, a domain's catalog is returned whole, and only its card has an endpoint.
        *(catalog_sources + card_urls if query.target_type else card_urls + catalog_sources),
        *([index_uri + _TXT_SUFFIX] if record_names or subject == domain else []),
    ]


async def _follow_source(context: ResolverContext, query: Query, domain: Subject, source: str) -> PathResult:
    subject, name = query.subject.with_type(query.subject.type), dns_aid.parse_dns_uri(source)
    expires_at = context.clock() + context.limits.direct_cache
    result = PathResult(subject, source, Pointer("artifact", DNS_AID_MEDIA_TYPE, source), expires_at)
    with TraceSpan("path", source) as span:
        if source.startswith("https:"):
            result.checked.append(Finding("authority", domain.name, f"it serves {source} over TLS"))
            await WebTraversal(context, query, result).probe_url(source, domain)
        elif source.endswith(_TXT_SUFFIX):
            await DnsTraversal(context, query, result, domain.name).follow_agent_list(name, domain)
        elif name.startswith("_index."):
            await DnsTraversal(context, query, result, domain.name).follow_index_record(name, domain)
        else:
            await DnsTraversal(context, query, result, domain.name).follow_agent_record(name)
        result.check_requirements(query)
        span.outcome = "found"
    return result


def _is_conclusive(task: asyncio.Task[Any], ignored_errors: tuple[type[Exception], ...]) -> bool:
    return task.done() and not isinstance(task.exception(), ignored_errors)


def _select_error(tasks: Sequence[asyncio.Task[PathResult]]) -> NotFound | Unavailable:
    """Return the most specific error of `tasks`, none of which has a result."""
    errors = [task.exception() for task in tasks if task.done()]
    for error_type in (TargetUnavailable, Unavailable):
        for error in errors:
            if isinstance(error, error_type):
                return error
    if len(errors) < len(tasks):
        return Unavailable("a direct path was too slow and timed out", reason=Reason.TIMEOUT)
    if redirects := [
        error.detail for error in errors if isinstance(error, NotFound) and error.reason == Reason.REDIRECT
    ]:
        return NotFound("; ".join(redirects), reason=Reason.REDIRECT)
    specific_errors = (error for error in errors if isinstance(error, NotFound) and error.reason)
    return next(specific_errors, NotFound("nothing in DNS-AID or at the domain's well-known paths"))
