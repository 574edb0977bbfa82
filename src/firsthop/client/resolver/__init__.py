"""Resolves a subject to a verified descriptor.

`resolver` has the public classes and the cache lookup. `pipeline` chooses between the direct paths and the
registries.
"""

from firsthop.client.descriptor_checks import Trust
from firsthop.client.resolver.config import Policy
from firsthop.client.resolver.resolver import AsyncResolver, Resolver
from firsthop.client.resolver.results import Resolution

__all__ = ["AsyncResolver", "Policy", "Resolution", "Resolver", "Trust"]
