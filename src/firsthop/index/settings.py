"""Operator settings."""

from pathlib import Path
from typing import Literal

import msgspec

from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.net.policy import NetworkPolicy

DEFAULT_PORT = 8420

ListingMode = Literal["review", "open", "closed"]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The configuration of an index, from options, environment variables and firsthop.toml."""

    data: Path
    database: str | None = None
    """A postgresql:// URL. Without one, SQLite in the data directory."""
    replica_database: str | None = None
    """The postgresql:// URL of a streaming standby of `database`, from which the server reads."""
    secret_file: Path | None = None
    """Encrypts the stored keys; must be the same on every node. Defaults to index.key in `data`."""
    public_url: str | None = None
    """Stored in the database once it has been set."""
    name: str = "firsthop index"
    limits: Limits = DEFAULT_LIMITS

    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    workers: int = 1
    tls_cert: Path | None = None
    tls_key: Path | None = None
    trusted_proxies: tuple[str, ...] = ()

    resolution: bool = True
    catalogue: bool = True
    resolve_token: str | None = None
    """Makes the resolution plane private."""
    catalogue_token: str | None = None
    """Makes the catalogue plane private."""
    listing: ListingMode = "review"
    """How publishers' listings are admitted to the catalogue."""
    search_model: str | None = None
    """The directory or Hugging Face name of an ONNX sentence encoder for search."""
    open_admission: bool = False
    peers: tuple[str, ...] = ()
    """Indexes that the operator admits by configuration."""
    peer_tokens: tuple[str, ...] = ()
    """URL=TOKEN, for each peer whose catalogue is private."""

    network: NetworkPolicy = NetworkPolicy()
    """The network policy for peers and sources, which the operator selects."""
    proof_networks: tuple[str, ...] = ()
    """Private CIDR ranges allowed for proof fetches. Separate from `network`: anyone can trigger these."""
    listing_networks: tuple[str, ...] = ()
    """Private CIDR ranges allowed for fetches of listed descriptors, whose content becomes public."""
    smtp: str | None = None
    """smtp://user:password@host:587 (STARTTLS) or smtps://…"""
    mail_from: str | None = None
    oidc_issuers: tuple[str, ...] = ()
    """PLATFORM=ISSUER_URL; GitHub Actions is configured by default."""
    oidc_environments: tuple[str, ...] = ()
    """Names of deployment environments that may publish, in addition to the default branch."""
    spiffe_bundles: tuple[str, ...] = ()
    """TRUST_DOMAIN=FILE"""
    witnesses: tuple[str, ...] = ()
    """URL=VERIFIER_KEY"""

    @property
    def proof_network(self) -> NetworkPolicy:
        """The network policy for proof fetches."""
        return msgspec.structs.replace(self.network, allow_networks=self.proof_networks)

    @property
    def listing_network(self) -> NetworkPolicy:
        """The network policy for fetches of listed descriptors."""
        return msgspec.structs.replace(self.proof_network, allow_networks=self.listing_networks)

    @property
    def listing_mode(self) -> ListingMode:
        """`listing`, or "closed" if the catalogue plane is off."""
        return self.listing if self.catalogue else "closed"

    @property
    def listen_url(self) -> str:
        """The URL of the listen address, with a wildcard address replaced by loopback."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"{'https' if self.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}"
