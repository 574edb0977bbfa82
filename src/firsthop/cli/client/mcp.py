"""The `mcp` command."""

import asyncio
from importlib.util import find_spec
from typing import Any

import click
import msgspec

from firsthop.cli.client.catalogue_token import catalogue_token_option, select_catalogue_tokens
from firsthop.cli.client.resolve import policy_options, registry_options
from firsthop.cli.client.trust_options import trust_options
from firsthop.cli.options import network_options
from firsthop.client.resolver import AsyncResolver, Policy, Trust
from firsthop.client.resolver.config import create_index_configs
from firsthop.core.errors import MissingDependency, Reason
from firsthop.net.policy import NetworkPolicy


@click.command("mcp")
@registry_options
@catalogue_token_option
@policy_options
@trust_options
@network_options
def serve_mcp(
    resolver_arguments: dict[str, Any],
    catalogue_token: tuple[str, ...],
    policy: Policy,
    trust: Trust,
    network: NetworkPolicy,
) -> None:
    """Offer resolve, verify, search and find_agents as MCP tools, on standard input and output.

    The options set the indexes and the policy, which no tool call can change. Needs the MCP SDK.

    \b
    Example:
      firsthop mcp --index https://index.example
    """
    if find_spec("mcp") is None:
        raise MissingDependency(
            'this command needs the MCP SDK: run pip install "mcp>=2.4"',
            reason=Reason.MISSING_EXTRA,
        )
    from firsthop.client.mcp_server import McpTools

    resolver_arguments["catalogue_token"] = select_catalogue_tokens(
        catalogue_token, resolver_arguments["index"]
    )
    resolver = AsyncResolver(
        **resolver_arguments, policy=msgspec.structs.replace(policy, trust=trust), network=network
    )
    index_configs = create_index_configs(
        resolver_arguments["index"],
        resolver_arguments["index_key"],
        resolver_arguments["index_token"],
        catalogue_token=resolver_arguments["catalogue_token"],
    )
    asyncio.run(McpTools(resolver, index_configs, network).serve_stdio())
