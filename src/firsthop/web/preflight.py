"""Validates server settings before any worker starts, so that an invalid setting gives a one-line error."""

import ipaddress
import os
import re
import socket
import ssl
from collections.abc import Iterator

from firsthop.core.errors import ConfigurationError
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.urls import is_loopback, normalize_index_url, parse_origin
from firsthop.index.context import Index
from firsthop.index.federation.peer_tokens import parse_peer_tokens
from firsthop.index.identity import Identity
from firsthop.index.settings import Settings


def validate_settings(settings: Settings) -> None:
    """Raise ConfigurationError if a CIDR range, URL or TLS file in `settings` is invalid."""
    cidrs_by_flag = {
        "--trusted-proxy": settings.trusted_proxies,
        "--allow-proof-network": settings.proof_networks,
    }
    for flag, cidr in [(flag, cidr) for flag, cidrs in cidrs_by_flag.items() for cidr in cidrs]:
        try:
            ipaddress.ip_network(cidr, strict=False)
        except ValueError:
            raise ConfigurationError(
                f"{flag} {format_truncated_repr(cidr)} is not a range such as 10.0.0.0/8"
            ) from None
    for url in filter(None, [settings.public_url, *settings.peers]):
        normalize_index_url(url)
    if settings.replica_database:
        if not settings.database:
            raise ConfigurationError("--replica-database needs --database, the URL of the PostgreSQL primary")
        from firsthop.store.postgres_replica import validate_replica_url

        validate_replica_url(settings.replica_database)
    parse_peer_tokens(settings.peer_tokens)
    token = settings.catalogue_token
    # An unset shell variable gives an empty value, which would leave the catalogue public.
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise ConfigurationError("--catalogue-token must be printable ASCII without spaces, and not empty")
    if settings.witnesses:
        from firsthop.index.witnessing import parse_witness_settings

        parse_witness_settings(settings.witnesses)
    if settings.tls_cert:
        try:
            # Pass an empty password: with None, OpenSSL prompts for one.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, "")
        except ssl.SSLError as error:
            raise ConfigurationError(
                "--tls-cert and --tls-key must be a PEM certificate and its unencrypted key "
                f"({error.reason or 'unreadable'})"
            ) from None


def validate_evidence_settings(index: Index) -> None:
    """Raise ConfigurationError if the SMTP, OIDC or SPIFFE settings are invalid.

    Their libraries are slow to import, so nothing is loaded unless one of them is configured.
    """
    if index.settings.smtp or index.settings.oidc_issuers or index.settings.spiffe_bundles:
        from firsthop.index.evidence import EvidenceService

        EvidenceService(index)


def check_listen_address(host: str, port: int) -> int:
    """Bind `host` and `port` once, and return the bound port. Raise ConfigurationError on failure.

    Workers bind with SO_REUSEPORT, so they would not detect another server on the same port.
    """
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
    except ValueError:
        raise ConfigurationError(
            f"--host {format_truncated_repr(host)} is not an address such as 127.0.0.1 or ::"
        ) from None
    try:
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise ConfigurationError(
            f"cannot listen on {host} port {port}: {os.strerror(error.errno or 0)}"
        ) from None


def list_startup_warnings(settings: Settings, identity: Identity) -> Iterator[str]:
    """Yield a message for each setting or state that prevents clients from using the index correctly."""
    scheme, host, _ = parse_origin(identity.url)
    if not identity.url_is_configured and not is_loopback(settings.host):
        yield (
            f"listening beyond loopback with no --public-url: the public URL is {identity.url} "
            "regardless of the Host header, and proofs and statements must contain that URL"
        )
    if scheme == "http" and not is_loopback(host):
        yield "clients refuse plain http beyond loopback: set --tls-cert, or an https --public-url"
    if scheme == "https" and not settings.tls_cert and not settings.trusted_proxies:
        yield "behind a proxy with no --trusted-proxy: all clients share the proxy's rate limits"
    if settings.peer_tokens and not settings.catalogue_token:
        yield "--peer-token with no --catalogue-token: this index's public search shows the peer's entries"
    if identity.recovery_pending:
        yield "recovery is pending after a restore or a move, so lookups fail: see `firsthop restore -h`"
