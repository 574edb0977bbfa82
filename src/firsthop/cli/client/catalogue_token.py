"""The option that gives a client the token of a private catalogue."""

import os
from collections.abc import Sequence

import click
from click.core import ParameterSource

from firsthop.client.resolver.config import parse_per_index_values
from firsthop.core.urls import normalize_index_url

# FIRSTHOP_CATALOGUE_TOKEN is a server's own token, which must not be sent to other indexes.
catalogue_token_option = click.option(
    "--catalogue-token",
    multiple=True,
    metavar="[URL=]TOKEN",
    envvar="FIRSTHOP_INDEX_CATALOGUE_TOKEN",
    help="The token of a private catalogue.",
)


def select_catalogue_tokens(arguments: Sequence[str], index_urls: Sequence[str]) -> dict[str, str]:
    """Return the tokens in `arguments` for `index_urls`, by normalized URL. Raises MalformedRequest.

    A token without a URL is for the first index: of FIRSTHOP_INDEX if it comes from the environment.
    """
    tokens = parse_per_index_values(arguments) or {}
    if isinstance(tokens, str):
        source = click.get_current_context().get_parameter_source("catalogue_token")
        is_from_environment = source is ParameterSource.ENVIRONMENT
        owners = os.environ.get("FIRSTHOP_INDEX", "").split() if is_from_environment else index_urls
        tokens = dict.fromkeys(owners[:1], tokens)
    tokens_by_url = {normalize_index_url(url): token for url, token in tokens.items()}
    return {url: tokens_by_url[url] for url in map(normalize_index_url, index_urls) if url in tokens_by_url}
