"""Follows a pointer to its descriptor through catalogs and DNS-AID records, verifying each step."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from firsthop.client import dns_aid
from firsthop.client.descriptor_checks import Finding, verify_descriptor
from firsthop.client.resolver.config import Query, ResolverContext
from firsthop.client.resolver.endpoint_discovery import discover_endpoint
from firsthop.client.resolver.http import fetch_body
from firsthop.client.resolver.results import PathResult, Pointer
from firsthop.client.tracing import TraceSpan
from firsthop.core.errors import MalformedRequest, NotFound, Problem, Reason, Unavailable, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.statements import DNS_AID_MEDIA_TYPE, validate_target_url
from firsthop.core.subjects import Subject
from firsthop.descriptors.ai_catalog import AiCatalog
from firsthop.descriptors.ai_catalog_traversal import (
    LocatedCatalogEntry,
    find_subject_entries,
    load_entry_descriptor,
    require_single_identifier,
)
from firsthop.descriptors.json_documents import check_digest
from firsthop.descriptors.media_types import AI_CATALOG, canonicalize_media_type, get_descriptor_kind
from firsthop.descriptors.model import Descriptor, create_endpoint
from firsthop.descriptors.read import read_descriptor

_INDEX_PREFIXES = ("_index.", "_entries.", "_catalog.")


class TargetUnavailable(Unavailable):
    """The subject has a target, but fetching it failed. The member `targetUrl` is its URL."""


async def follow_pointer(context: ResolverContext, query: Query, result: PathResult, owner: Subject) -> None:
    """Follow `result.target`, a binding of `owner`, and record the outcome in `result`.

    Raises NotFound if a container does not list the subject, Unavailable, or Unverifiable.
    """
    url = result.target.target_url
    if url[:4].lower() == "dns:":
        name = dns_aid.parse_dns_uri(url)
        domain = dns_aid.get_scope_domain(name, owner.domain)
        await DnsTraversal(context, query, result, domain).follow_target(name, owner)
    else:
        await WebTraversal(context, query, result).follow_target(owner)


class WebTraversal:
    """Follows https URLs for `query`, and records the outcome in `result`.

    An `owner` argument is the subject that published the pointer: `result.subject`, or its domain.
    """

    def __init__(self, context: ResolverContext, query: Query, result: PathResult) -> None:
        self._context, self._query, self._result = context, query, result

    async def follow_target(self, owner: Subject) -> None:
        """Follow `result.target`. Raises TargetUnavailable if it is missing, Unverifiable if invalid."""
        pointer = self._result.target
        url, media_type = pointer.target_url, pointer.target_type
        if get_descriptor_kind(media_type) is None:
            self._result.notices.append(
                f"The type {format_truncated_repr(media_type)} is not one that firsthop reads."
            )
            if pointer.target_digest:
                await self.fetch_target(url, pointer.target_digest)
            return
        try:
            body = await self.fetch_target(url, pointer.target_digest)
            descriptor = read_descriptor(body, self._context.limits)
        except MalformedRequest as error:
            raise _create_descriptor_error(url, error) from None
        _check_media_type(descriptor, url, media_type)
        await self.follow_document(descriptor, url, owner)

    async def probe_url(self, url: str, owner: Subject, digest: str | None = None) -> None:
        """Follow a `url` that may not exist. Raises NotFound unless it has a descriptor for the subject."""
        try:
            body = await fetch_body(self._context, url)
            self._check_body_digest(body, url, digest)
            descriptor = read_descriptor(body, self._context.limits)
        except Unverifiable:
            raise
        except Problem as error:
            if isinstance(error, Unavailable) and error.reason not in (Reason.NXDOMAIN, Reason.NO_ADDRESS):
                raise
            reason = error.reason if error.reason == Reason.REDIRECT else None
            raise NotFound(f"no descriptor at {url}: {error.detail}", reason=reason) from None
        is_empty_catalog = isinstance(descriptor, AiCatalog) and not descriptor.entries
        if is_empty_catalog or descriptor.kind == "did-document":
            raise NotFound(f"{url} lists no agent")
        self._result.target = Pointer("artifact", descriptor.media_type, url, digest)
        await self.follow_document(descriptor, url, owner)

    async def follow_document(self, descriptor: Descriptor, url: str, owner: Subject) -> None:
        """Verify the `descriptor` fetched from `url` or, for a catalog, the subject's entry in it.

        Raises NotFound if `owner` is the subject's domain and `descriptor` does not list the subject.
        """
        result, target_type = self._result, self._query.target_type
        result.route.append((owner, url))
        is_own_pointer = owner == result.subject
        is_catalog_requested = is_own_pointer and (
            target_type == AI_CATALOG or (owner.type == "domain" and target_type is None)
        )
        if isinstance(descriptor, AiCatalog) and not is_catalog_requested:
            if located_entry := await self._find_catalog_entry(descriptor, url):
                ancestor: LocatedCatalogEntry | None = located_entry
                while ancestor:
                    result.route.append((owner, ancestor.catalog_url))
                    ancestor = ancestor.parent
                await self._follow_catalog_entry(located_entry)
                return
            result.notices.append(f"The catalog has no entry for {result.subject}.")
        if not is_own_pointer:
            raise NotFound(f"{url} does not list {result.subject}")
        await self._verify_descriptor(descriptor, url)

    async def fetch_target(self, url: str, digest: str | None = None) -> bytes:
        """Return the body of `url`. Raises TargetUnavailable, or Unverifiable if it fails `digest`."""
        try:
            body = await self._fetch_linked_document(url)
        except Unavailable as error:
            detail = f"{self._result.subject} has a target, but it could not be fetched: {error.detail}"
            raise TargetUnavailable(detail, reason=error.reason, targetUrl=url, **error.members) from None
        self._check_body_digest(body, url, digest)
        return body

    async def _find_catalog_entry(self, catalog: AiCatalog, url: str) -> LocatedCatalogEntry | None:
        try:
            matches = await find_subject_entries(
                catalog, url, self._result.subject, self._fetch_linked_document, self._context.limits
            )
        except MalformedRequest as error:
            detail = f"{url} could not be traversed completely: {error.detail}"
            raise Unavailable(detail, reason=error.reason) from None
        matches = [match for match in matches if self._query.target_type in (None, match.entry.type)]
        require_single_identifier(matches, self._result.subject)
        return next(iter(matches), None)

    async def _follow_catalog_entry(self, located_entry: LocatedCatalogEntry) -> None:
        context, result, entry = self._context, self._result, located_entry.entry
        url = located_entry.url or located_entry.catalog_url
        result.target = Pointer("artifact", entry.type, url, entry.digest)
        result.route.append((result.subject, url))
        detail = f"{format_truncated_repr(entry.identifier)} names the subject exactly"
        result.checked.append(Finding("catalog entry", located_entry.catalog_url, detail))
        # No feed reports the removal of a catalog entry, so limit how long it is cached.
        result.limit_expiry(context.clock() + context.limits.direct_cache)
        try:
            validate_target_url(url, entry.type)
            if self._query.fetch and entry.kind:
                descriptor = await load_entry_descriptor(located_entry, self.fetch_target, context.limits)
                _check_media_type(descriptor, url, entry.type)
                await self._verify_descriptor(descriptor, url, located_entry)
            elif self._query.fetch and located_entry.url:
                await self.follow_target(result.subject)
        except MalformedRequest as error:
            raise _create_descriptor_error(url, error) from None

    async def _verify_descriptor(
        self, descriptor: Descriptor, url: str, located_entry: LocatedCatalogEntry | None = None
    ) -> None:
        if not self._query.fetch:
            return
        context, result, trust = self._context, self._result, self._query.policy.trust
        with TraceSpan("verify", descriptor.kind):
            now = context.clock()
            verification = await verify_descriptor(
                context.fetcher, descriptor, url, trust, context.limits, now, result.subject, located_entry
            )
        result.descriptor, result.endpoint = descriptor, descriptor.endpoint
        result.checked += verification.checked
        result.asserted += verification.asserted
        result.limit_expiry(verification.expires_at)
        if descriptor.endpoints and not result.endpoint:
            endpoint = descriptor.endpoints[0]
            result.notices.append(
                f"No endpoint is safe to call: {format_truncated_repr(endpoint.url)} {endpoint.caution}."
            )

    async def _fetch_linked_document(self, url: str) -> bytes:
        """Raise every failure as Unavailable: a missing document does not imply a missing subject."""
        try:
            return await fetch_body(self._context, url)
        except Problem as error:
            raise Unavailable(error.detail, reason=error.reason, **error.members) from None

    def _check_body_digest(self, body: bytes, url: str, digest: str | None) -> None:
        self._result.size_bytes += len(body)
        if digest:
            check_digest(digest, body, url)
            self._result.checked.append(Finding("target digest", self._result.source, f"{url} has {digest}"))


def _check_media_type(descriptor: Descriptor, url: str, media_type: str) -> None:
    if descriptor.media_type != canonicalize_media_type(media_type):
        raise Unverifiable(
            f"{url} should be of the kind {get_descriptor_kind(media_type)}, not {descriptor.kind}",
            reason=Reason.WRONG_TYPE,
        )


def _create_descriptor_error(url: str, error: MalformedRequest) -> Unverifiable:
    detail = f"{format_truncated_repr(url)} is not a descriptor: {error.detail}"
    return Unverifiable(detail, reason=Reason.NOT_A_DESCRIPTOR)


class DnsTraversal:
    """Follows DNS-AID records for `query`, and records the outcome in `result`.

    A record that points outside `domain` is followed only if DNSSEC validates it.
    """

    def __init__(self, context: ResolverContext, query: Query, result: PathResult, domain: str) -> None:
        self._context, self._query, self._result, self._domain = context, query, result, domain
        self._web = WebTraversal(context, query, result)

    async def follow_target(self, name: str, owner: Subject) -> None:
        """Follow the DNS `name` in a binding of `owner`, which identifies an index or one agent.

        If it has no result, raises Unavailable for the subject's own binding and NotFound for its domain's.
        """
        subject = self._result.subject
        name = f"_index.{name}" if name.startswith("_agents.") else name
        if name.startswith(_INDEX_PREFIXES):
            record_names = dns_aid.get_agent_record_names(subject, self._domain)
            attempts = [
                *(partial(self.follow_agent_record, record_name) for record_name in record_names),
                partial(self.follow_index_record, name, owner),
                partial(self.follow_agent_list, name, owner),
            ]
        else:
            attempts = [partial(self.follow_agent_record, name)] if owner == subject else []
        errors = []
        for attempt in attempts:
            try:
                return await attempt()
            except NotFound as error:
                errors.append(error)
        detail = "; ".join([f"dns:{name} has no result for {subject}", *(error.detail for error in errors)])
        if any(error.reason == Reason.OFF_DOMAIN for error in errors):
            raise Unverifiable(detail, reason=Reason.OFF_DOMAIN)
        raise Unavailable(detail, reason=Reason.ABSENT) if owner == subject else NotFound(detail)

    async def follow_index_record(self, name: str, owner: Subject) -> None:
        """Follow the SVCB index record at `name` to its catalog. Raises NotFound."""

        async def follow_record(record: dns_aid.ServiceRecord) -> None:
            url = record.descriptor_url or f"{record.origin}/.well-known/ai-catalog.json"
            await self._web.probe_url(url, owner, record.digest)

        await self._follow_service_records(name, owner, follow_record)

    async def follow_agent_list(self, name: str, owner: Subject) -> None:
        """Follow the TXT index at `name`, the only source of legacy record names. Raises NotFound."""
        result, label = self._result, dns_aid.get_agent_label(self._result.subject)
        protocol_by_agent, ttl = await dns_aid.lookup_agent_list(self._context.fetcher.dns, name)
        self._record_dns_step(name, owner, ttl)
        result.asserted.append(Finding("list of agents", name, "a TXT record"))
        if label in protocol_by_agent:
            with suppress(NotFound):
                await self.follow_agent_record(f"{label}.{self._domain}")
                return
            await self.follow_agent_record(f"_{label}._{protocol_by_agent[label]}._agents.{self._domain}")
        elif owner == result.subject:
            result.agents = tuple(f"{agent}@{self._domain}" for agent in protocol_by_agent)
        else:
            raise NotFound(f"{name} does not list {result.subject}")

    async def follow_agent_record(self, name: str) -> None:
        """Follow the agent's SVCB record at `name` to its endpoint or document. Raises NotFound."""
        await self._follow_service_records(
            name, self._result.subject, partial(self._follow_agent_service, name)
        )

    async def _follow_agent_service(self, name: str, record: dns_aid.ServiceRecord) -> None:
        result = self._result
        if not (record.protocol or record.descriptor_url):
            raise NotFound(f"the SVCB record at {name} has no agent protocol or capability document")
        result.target = Pointer("artifact", DNS_AID_MEDIA_TYPE, f"dns:{name}")
        if record.descriptor_url:
            result.route.append((result.subject, record.descriptor_url))
            if self._query.fetch:
                await self._follow_capability_document(record.descriptor_url, record.digest)
        if not (result.descriptor and result.descriptor.endpoints):
            await self._select_service_endpoint(record)

    async def _select_service_endpoint(self, record: dns_aid.ServiceRecord) -> None:
        """An SVCB record has no path. An A2A client can start from the origin, but an MCP client cannot."""
        result, protocol = self._result, record.protocol.removeprefix("https")
        may_discover = protocol and self._query.fetch and not result.descriptor
        if may_discover and (discovered := await discover_endpoint(self._context, record.origin, protocol)):
            result.size_bytes += len(discovered.descriptor.json)
            await self._web.follow_document(discovered.descriptor, discovered.url, result.subject)
            result.endpoint = discovered.endpoint
            return
        if protocol:
            result.notices.append(f"The {protocol} endpoint is on {record.origin}, but its path is unknown.")
        endpoint = create_endpoint(record.origin, protocol, "")
        result.endpoint = endpoint if endpoint.safe and protocol != "mcp" else None

    async def _follow_capability_document(self, url: str, digest: str | None) -> None:
        body, result = await self._web.fetch_target(url, digest), self._result
        try:
            descriptor = read_descriptor(body, self._context.limits)
        except MalformedRequest:
            # DNS-AID does not specify the document's format, so an unknown one is not an error.
            result.notices.append(f"The record's capability document, {url}, is not one that firsthop reads.")
        else:
            result.target = Pointer("artifact", descriptor.media_type, url, digest)
            await self._web.follow_document(descriptor, url, result.subject)

    async def _follow_service_records(
        self, name: str, owner: Subject, follow_record: Callable[[dns_aid.ServiceRecord], Awaitable[None]]
    ) -> None:
        """Try the records at `name` by priority. If each is absent or down, raise the first one's error."""
        errors: list[Problem] = []
        for record in await dns_aid.lookup_services(self._context.fetcher.dns, name, self._domain):
            try:
                with self._result.restore_on_error():
                    self._record_service(name, owner, record)
                    return await follow_record(record)
            except (NotFound, Unavailable) as error:
                errors.append(error)
        raise errors[0]

    def _record_service(self, name: str, owner: Subject, record: dns_aid.ServiceRecord) -> None:
        self._record_dns_step(name, owner, record.ttl)
        if record.authenticated:
            findings, validation = self._result.checked, "the resolver validated it with DNSSEC"
        else:
            findings, validation = self._result.asserted, "no DNSSEC, but within the domain"
        findings.append(Finding("DNS record", name, f"points to {record.origin}; {validation}"))

    def _record_dns_step(self, name: str, owner: Subject, ttl: float) -> None:
        self._result.route.append((owner, f"dns:{name}"))
        self._result.limit_expiry(self._context.clock() + min(ttl, self._context.limits.direct_cache))
