"""The tokens with which the crawler reads private peers."""

from collections.abc import Iterable

from firsthop.core.errors import ConfigurationError
from firsthop.core.urls import normalize_index_url


def parse_peer_tokens(values: Iterable[str]) -> dict[str, str]:
    """Return the URL=TOKEN `values` by normalized URL. Raises MalformedRequest, which names no token."""
    pairs = [value.partition("=")[::2] for value in values]
    if not all("://" in url and token for url, token in pairs):
        raise ConfigurationError("--peer-token takes URL=TOKEN, such as https://peer.example=secret")
    return {normalize_index_url(url): token for url, token in pairs}
