"""Verifies one search match. Its members only select what to resolve; none of them is trusted."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from firsthop.client.agent_search.results import AgentMatch
from firsthop.client.resolver.config import Policy, Query
from firsthop.client.resolver.results import Resolution
from firsthop.client.resolver.traversal import TargetUnavailable
from firsthop.core.errors import MalformedRequest, NotFound, Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits
from firsthop.core.search import LOCAL_ORIGIN, SearchMatch
from firsthop.core.statements import to_comparable_url
from firsthop.core.subjects import Subject, parse_subject
from firsthop.core.urls import normalize_index_url
from firsthop.descriptors.ai_catalog import AiCatalog
from firsthop.descriptors.ai_catalog_traversal import get_release_sort_key, walk_catalog
from firsthop.descriptors.json_documents import get_string
from firsthop.descriptors.media_types import A2A_CARD, MCP_SERVER, canonicalize_media_type
from firsthop.descriptors.model import Capability, Descriptor, Endpoint

type QueryResolver = Callable[[Query], Awaitable[Resolution]]

_TARGET_TYPES_BY_PROTOCOL = {"a2a": A2A_CARD, "mcp": MCP_SERVER}
_POINTER_POLICY = Policy(paths="registry-only")


class VerifiedMatch(NamedTuple):
    """A `match`, and the `query` that resolves to it."""

    match: AgentMatch
    query: Query


class MatchVerifier:
    """Verifies matches with `resolve_query`, under `policy`. A non-empty `protocol` restricts endpoints."""

    def __init__(
        self,
        resolve_query: QueryResolver,
        configured_urls: Collection[str],
        policy: Policy,
        protocol: str,
        limits: Limits,
    ) -> None:
        self._resolve_query, self._configured_urls = resolve_query, configured_urls
        self._policy, self._protocol, self._limits = policy, protocol, limits

    async def verify_entry(self, entry: SearchMatch) -> VerifiedMatch:
        """Resolve the subject of `entry`, and find its capability in the verified descriptor.

        Raises NotFound if the descriptor lacks the capability or a safe endpoint, and otherwise as
        `AsyncResolver.resolve` does.
        """
        subject = parse_subject(entry.subject or "", entry.subject_type)
        query = Query(subject, _TARGET_TYPES_BY_PROTOCOL.get(entry.protocol or ""), True, self._policy)
        if entry.source_hub == LOCAL_ORIGIN or self._policy.paths == "direct-only":
            return await self._verify_listed_target(entry, query)
        query = replace(query, origin=normalize_index_url(entry.origin))
        policy = replace(self._policy, paths="registry-only")
        try:
            return await self._verify_listed_target(
                entry, replace(query, policy=replace(policy, recheck=True))
            )
        except Unverifiable as error:
            may_skip_recheck = query.origin in self._configured_urls and not policy.recheck
            if not (error.reason == Reason.NOT_RECHECKABLE and may_skip_recheck):
                raise
        return await self._verify_listed_target(entry, replace(query, policy=policy))

    async def revalidate_match(self, entry: SearchMatch, verified: VerifiedMatch) -> VerifiedMatch:
        """Return `verified` if it is still current, and otherwise raise or return as `verify_entry` does."""
        current, previous = await self._resolve_query(verified.query), verified.match.resolution
        is_unchanged = (current.descriptor, current.binding) == (previous.descriptor, previous.binding)
        return verified if is_unchanged else await self.verify_entry(entry)

    async def _verify_listed_target(self, entry: SearchMatch, query: Query) -> VerifiedMatch:
        # An entry does not name its binding's type. Its protocol implies the usual one, which saves a lookup.
        if query.target_type is None:
            target_type = await self._find_listed_type(entry, query)
            return await self._verify_target(entry, replace(query, target_type=target_type))
        try:
            return await self._verify_target(entry, query)
        except NotFound, TargetUnavailable:
            target_type = await self._find_listed_type(entry, query)
            if target_type in (None, query.target_type):
                raise
        return await self._verify_target(entry, replace(query, target_type=target_type))

    async def _find_listed_type(self, entry: SearchMatch, query: Query) -> str | None:
        if query.path_strategy == "direct-only" or not entry.descriptor_url:
            return None
        with suppress(NotFound):
            resolution = await self._resolve_query(
                replace(query, target_type=None, fetch=False, policy=_POINTER_POLICY)
            )
            for pointer in (resolution.target, *resolution.alternatives):
                if to_comparable_url(pointer.target_url) == to_comparable_url(entry.descriptor_url):
                    return canonicalize_media_type(pointer.target_type)
        return None

    async def _verify_target(self, entry: SearchMatch, query: Query) -> VerifiedMatch:
        resolution, capability = await self._resolve_query(query), None
        if isinstance(resolution.descriptor, AiCatalog):
            query = await self._create_artifact_query(entry, query, resolution.descriptor)
            resolution = await self._resolve_query(query)
        elif resolution.descriptor:
            capability = _find_capability(entry, resolution.descriptor)
        endpoint = _select_endpoint(resolution, self._protocol)
        if not (resolution.descriptor and endpoint):
            raise NotFound(
                f"{resolution.subject} has no descriptor with a safe {self._protocol or 'https'} endpoint",
                reason=Reason.NO_ENDPOINT,
            )
        match = AgentMatch(
            subject=resolution.subject,
            subject_type=resolution.subject_type,
            evidence=_get_evidence_type(resolution),
            capability=capability,
            endpoint=endpoint,
            descriptor=resolution.descriptor,
            resolution=resolution,
            origin=entry.origin,
            score=entry.score,
        )
        return VerifiedMatch(match, query)

    async def _create_artifact_query(self, entry: SearchMatch, query: Query, catalog: AiCatalog) -> Query:
        """Return the query for the artifact that `entry` names, which gets every check of a resolve."""
        artifacts = [
            artifact
            async for level in walk_catalog(catalog, "", None, self._limits)
            for artifact in level
            if entry.name in (artifact.entry.name, artifact.entry.identifier)
        ]
        if not artifacts:
            raise _create_no_capability_error(entry)
        artifact = max(artifacts, key=get_release_sort_key).entry
        subject = _parse_artifact_subject(artifact.identifier, query.subject)
        return replace(query, subject=subject, target_type=canonicalize_media_type(artifact.type))


def _parse_artifact_subject(identifier: str, owner: Subject) -> Subject:
    with suppress(MalformedRequest):
        is_short_name = ":" not in identifier and "@" not in identifier
        subject = parse_subject(f"{identifier}@{owner.domain}" if is_short_name else identifier)
        if subject.anchor == owner.anchor:
            return subject.with_type(subject.type)
    raise Unverifiable(
        f"the evidence of {owner} does not cover {format_truncated_repr(identifier)} in its catalog",
        reason=Reason.WRONG_SUBJECT,
    )


def _find_capability(entry: SearchMatch, descriptor: Descriptor) -> Capability | None:
    if not descriptor.capabilities and entry.name == descriptor.name:
        return None
    for capability in descriptor.capabilities:
        if capability.name == entry.name:
            return capability
    # The entries of skills with equal names are named by their ids.
    for capability in descriptor.capabilities:
        if get_string(capability.document, "id") == entry.name:
            return capability
    raise _create_no_capability_error(entry)


def _create_no_capability_error(entry: SearchMatch) -> NotFound:
    detail = f"the verified descriptor of {entry.subject} does not list {format_truncated_repr(entry.name)}"
    return NotFound(detail, reason=Reason.NO_CAPABILITY)


def _select_endpoint(resolution: Resolution, protocol: str) -> Endpoint | None:
    endpoints = (resolution.endpoint, *(resolution.descriptor.endpoints if resolution.descriptor else ()))
    return next((item for item in endpoints if item and item.safe and protocol in ("", item.protocol)), None)


def _get_evidence_type(resolution: Resolution) -> str:
    if resolution.binding:
        return resolution.binding.authority.type
    return "direct" if resolution.path == "direct" else "unsigned"
