"""The URL of an HTTP proxy. No message or repr contains its credentials."""

from base64 import b64encode
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes, urlsplit

from firsthop.core.errors import ConfigurationError, MalformedRequest
from firsthop.core.urls import normalize_url


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy at `url`, which has no credentials, and the `headers` of each CONNECT request."""

    url: str
    headers: dict[str, str] = field(repr=False)


def parse_proxy_url(text: str) -> Proxy:
    """Parse [http://][USER:PASSWORD@]HOST[:PORT]. Raise ConfigurationError if `text` is invalid."""
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        credentials, _, authority = parts.netloc.rpartition("@")
        if parts.scheme != "http" or parts.path.strip("/") or "?" in text or "#" in text:
            raise ValueError
        url = normalize_url(f"http://{authority}").removesuffix("/")
        user, _, password = credentials.partition(":")
        basic_credentials = b64encode(unquote_to_bytes(f"{user}:{password}")).decode()
    except ValueError, MalformedRequest:
        raise ConfigurationError(
            "--proxy takes http://host:3128 or http://user:password@host:3128, "
            "with any / ? # in the password percent-encoded"
        ) from None
    return Proxy(url, {"Proxy-Authorization": f"Basic {basic_credentials}"} if credentials else {})
