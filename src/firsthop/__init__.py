"""Resolve agents and search for capabilities, with verified results."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from firsthop.client.agent_search.results import AgentMatch, AgentMatches, MatchFailure
    from firsthop.client.audit import AsyncAuditor, Auditor
    from firsthop.client.catalogue import AsyncCatalogueReader, CatalogueReader
    from firsthop.client.descriptor_checks import Trust
    from firsthop.client.fleet.ard_export import export_ard
    from firsthop.client.fleet.dns_export import export_dns
    from firsthop.client.fleet.manifest import Manifest
    from firsthop.client.publisher import AsyncPublisher, Publisher
    from firsthop.client.resolver import AsyncResolver, Policy, Resolution, Resolver
    from firsthop.client.search import AsyncSearcher, Searcher
    from firsthop.core.errors import (
        ConfigurationError,
        DamagedDatabase,
        FileError,
        MalformedRequest,
        MissingDependency,
        NotFound,
        Problem,
        RateLimited,
        Reason,
        Revoked,
        Stale,
        Suspended,
        Unauthorized,
        Unavailable,
        Unverifiable,
    )
    from firsthop.core.keys import PrivateKey, PublicKey
    from firsthop.core.limits import Limits
    from firsthop.core.targets import Target
    from firsthop.core.witness_policy import WitnessPolicy
    from firsthop.net.policy import NetworkPolicy

__all__ = [
    "AgentMatch",
    "AgentMatches",
    "AsyncAuditor",
    "AsyncCatalogueReader",
    "AsyncPublisher",
    "AsyncResolver",
    "AsyncSearcher",
    "Auditor",
    "CatalogueReader",
    "ConfigurationError",
    "DamagedDatabase",
    "FileError",
    "Limits",
    "MalformedRequest",
    "Manifest",
    "MatchFailure",
    "MissingDependency",
    "NetworkPolicy",
    "NotFound",
    "Policy",
    "PrivateKey",
    "Problem",
    "PublicKey",
    "Publisher",
    "RateLimited",
    "Reason",
    "Resolution",
    "Resolver",
    "Revoked",
    "Searcher",
    "Stale",
    "Suspended",
    "Target",
    "Trust",
    "Unauthorized",
    "Unavailable",
    "Unverifiable",
    "WitnessPolicy",
    "export_ard",
    "export_dns",
]  # fmt: skip

# Imported lazily, because every command imports this package. Unlisted names are in core.errors.
_EXPORTS_BY_MODULE = {
    "client.agent_search.results": ("AgentMatch", "AgentMatches", "MatchFailure"),
    "client.audit": ("Auditor", "AsyncAuditor"),
    "client.catalogue": ("CatalogueReader", "AsyncCatalogueReader"),
    "client.descriptor_checks": ("Trust",),
    "client.fleet.ard_export": ("export_ard",),
    "client.fleet.dns_export": ("export_dns",),
    "client.fleet.manifest": ("Manifest",),
    "client.publisher": ("Publisher", "AsyncPublisher"),
    "client.resolver": ("Resolver", "AsyncResolver", "Policy", "Resolution"),
    "client.search": ("Searcher", "AsyncSearcher"),
    "core.keys": ("PrivateKey", "PublicKey"),
    "core.limits": ("Limits",),
    "core.targets": ("Target",),
    "core.witness_policy": ("WitnessPolicy",),
    "net.policy": ("NetworkPolicy",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'firsthop' has no attribute {name!r}")
        module = next(
            (module for module, names in _EXPORTS_BY_MODULE.items() if name in names), "core.errors"
        )
        return getattr(import_module(f"firsthop.{module}"), name)
