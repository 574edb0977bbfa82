"""The `search` command."""

import textwrap
from collections.abc import Iterator
from typing import Any

import click
import msgspec

from firsthop.cli.client.catalogue_token import catalogue_token_option, select_catalogue_tokens
from firsthop.cli.client.resolve import format_rows, policy_options, registry_options
from firsthop.cli.client.trust_options import trust_options
from firsthop.cli.options import network_options, option, output_options
from firsthop.cli.output import Output
from firsthop.client.agent_search.results import AgentMatch, AgentMatches
from firsthop.client.resolver import Policy, Resolver, Trust
from firsthop.client.resolver.config import create_index_configs
from firsthop.client.search import Searcher
from firsthop.core.errors import Unavailable
from firsthop.core.search import ANY_ORIGIN, SearchMatch
from firsthop.descriptors.json_documents import as_dict_list
from firsthop.descriptors.mcp import describe_package
from firsthop.descriptors.model import get_invoke_caution
from firsthop.net.policy import NetworkPolicy


@click.command("search")
@click.argument("text", nargs=-1)
@registry_options
@catalogue_token_option
@option("--protocol", metavar="a2a|mcp", help="Only the entries of this protocol.")
@option("--resolve", is_flag=True, help="Only listed agents, each resolved and verified.")
@option("--origin", default=ANY_ORIGIN, metavar="URL|local", help="Only the entries of this index.")
@option("--budget", type=click.FloatRange(0), metavar="USD", help="The highest price of a call.")
@option(
    "--page-size", "--limit", type=click.IntRange(1), default=10, show_default=True, help="Matches to show."
)
@option("--offset", type=click.IntRange(0), default=0, help="Matches to skip.")
@policy_options
@trust_options
@network_options
@output_options
def search_catalogue(
    text: tuple[str, ...],
    resolver_arguments: dict[str, Any],
    catalogue_token: tuple[str, ...],
    protocol: str | None,
    resolve: bool,
    origin: str,
    budget: float | None,
    page_size: int,
    offset: int,
    policy: Policy,
    trust: Trust,
    network: NetworkPolicy,
    out: Output,
) -> int:
    """Find capabilities by a sentence, keywords or a name. With no TEXT, browse. Exits 1 if nothing matches.

    Without --resolve, only the first --index is searched, and the matches are unverified claims.

    \b
    Example:
      firsthop search "will it rain in Oslo tomorrow" --index https://index.example
      firsthop search "order a birthday cake" --resolve --protocol a2a --index https://index.example
      firsthop search translate --origin local --budget 0.01 --index https://index.example --json
    """
    if not resolver_arguments["index"]:
        raise click.UsageError("Missing option '--index'.")
    resolver_arguments["catalogue_token"] = select_catalogue_tokens(
        catalogue_token, resolver_arguments["index"]
    )
    if resolve:
        if offset:
            raise click.UsageError("--offset cannot be combined with --resolve: raise --limit instead.")
        policy = msgspec.structs.replace(policy, trust=trust)
        with Resolver(**resolver_arguments, policy=policy, network=network) as resolver:
            agents = resolver.find_agents(
                " ".join(text), protocol=protocol, limit=page_size, origin=origin, budget=budget
            )
        return _print_agents(agents, out)
    index = create_index_configs(
        resolver_arguments["index"],
        None,
        resolver_arguments["index_token"],
        catalogue_token=resolver_arguments["catalogue_token"],
    )[0]
    with Searcher(index.url, token=index.catalogue_token, network=network) as searcher:
        results = searcher.search(
            " ".join(text), origin=origin, budget=budget, limit=page_size, offset=offset, protocol=protocol
        )
    out.print_result(results, (line for match in results.matches for line in _format_match(match)))
    if not results.complete:
        out.print_message("The index is still indexing its latest changes, so matches may be missing.")
    if not results.matches:
        out.print_message("Nothing more matches." if offset else "Nothing matches.")
    elif results.has_more:
        out.print_message(
            f"{results.total} match. For the next page, add --offset {results.offset + results.limit}"
        )
    return 0 if results.matches else 1


def _print_agents(agents: AgentMatches, out: Output) -> int:
    out.print_result(agents.to_json(), (line for agent in agents for line in (*_format_agent(agent), "")))
    warnings = [f"Skipped {item.subject}: {item.error.code}: {item.error.detail}" for item in agents.failures]
    warnings += [f"Could not search {index.index}: {index.detail}" for index in agents.unreachable_indexes]
    for warning in warnings:
        out.print_message(" ".join(warning.split()))
    if not agents.complete:
        out.print_message("The search is incomplete, so matches may be missing.")
    if agents:
        return 0
    out.print_message("No verified agent matches.")
    has_outage = any(isinstance(failure.error, Unavailable) for failure in agents.failures)
    return 3 if has_outage or agents.unreachable_indexes else 1


def _format_agent(agent: AgentMatch) -> Iterator[str]:
    endpoint = agent.endpoint
    return format_rows(
        {
            "subject": [f"{agent.subject} ({agent.subject_type})"],
            "match": [f"{agent.name}: {_shorten_description(agent.description)}"],
            "endpoint": [f"{endpoint.url} {endpoint.protocol} {endpoint.transport}"],
            "tenant": [endpoint.tenant] if endpoint.tenant else [],
            "header": endpoint.headers,
            "extension": endpoint.required_extensions,
            "evidence": [agent.evidence],
            "origin": [agent.origin],
            "notice": agent.resolution.notices,
        }
    )


def _shorten_description(description: str) -> str:
    return textwrap.shorten(description[:1000], 200, placeholder="…")


def _format_match(match: SearchMatch) -> Iterator[str]:
    properties = (match.input_schema or {}).get("properties")
    caution = get_invoke_caution(match.invoke_url, match.transport)  # a hub sends none
    details = {
        "does": _shorten_description(match.description or ""),
        "takes": ", ".join(properties) if isinstance(properties, dict) else None,
        "caution": match.input_schema_error and f"its input schema is invalid: {match.input_schema_error}",
        "call": not caution and match.invoke_url,
        "unsafe": caution and f"{match.invoke_url}: {caution}",
        "tenant": match.tenant,
        "subject": match.subject,
        "package": ", ".join(map(describe_package, as_dict_list(match.packages))),
        "price": match.price_per_call_usd is not None and f"{match.price_per_call_usd:g} USD",
        "origin": match.origin + (f", verified {match.verified_at}" if match.verified_at else ""),
    }
    # Collapse whitespace, so that a newline in a publisher's text cannot forge an output row.
    yield " ".join(match.name.split())
    yield from (f"  {label:<8}{' '.join(text.split())}" for label, text in details.items() if text)
    yield ""
