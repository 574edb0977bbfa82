"""The evidence providers that the settings of an index enable."""

import re
from collections.abc import Iterable
from pathlib import Path

from firsthop.core.errors import ConfigurationError, Reason, Unavailable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.subjects import Subject
from firsthop.core.urls import is_loopback, parse_origin
from firsthop.evidence import github
from firsthop.evidence.email import EmailEvidence
from firsthop.evidence.model import EvidenceProvider
from firsthop.evidence.oidc import PlatformEvidence
from firsthop.evidence.providers import EvidenceProviders
from firsthop.evidence.spiffe import WorkloadEvidence
from firsthop.index.context import Index
from firsthop.net.http import Fetcher
from firsthop.net.mail import Mailer
from firsthop.store import mail_code_store

_MAIL_LOCK = "mail"
_PLATFORM_PATTERN, _TRUST_DOMAIN_PATTERN = "[a-z][a-z0-9-]*", "(?:spiffe://)?[a-z0-9._-]+/?"


class EvidenceService:
    """Owns the evidence providers, and the HTTP fetcher and mailer that they use."""

    def __init__(self, index: Index) -> None:
        """Raises ConfigurationError for an invalid --smtp, --oidc-issuer or --spiffe-bundle setting."""
        self._index, settings, limits = index, index.settings, index.limits
        self._fetcher = Fetcher(settings.proof_network, limits)
        self._mailer = email = None
        if settings.smtp:
            if not settings.mail_from:
                raise ConfigurationError("--smtp needs --mail-from, the address that mail is sent from")
            self._mailer = Mailer(settings.smtp, settings.mail_from, settings.network, limits)
            email = EmailEvidence(
                self._mailer.send_mail,
                _DatabaseCodeStore(index),
                index.key_store.derive_secret("mail codes"),
                limits,
            )
        issuers = _parse_name_value_pairs(
            settings.oidc_issuers, _PLATFORM_PATTERN, "--oidc-issuer takes PLATFORM=URL"
        )
        bundles = _parse_name_value_pairs(
            settings.spiffe_bundles, _TRUST_DOMAIN_PATTERN, "--spiffe-bundle takes TRUST_DOMAIN=FILE"
        )
        self._providers = EvidenceProviders(
            self._fetcher,
            limits,
            email=email,
            platforms={
                name: self._create_platform_provider(url)
                for name, url in ({"github": github.ISSUER_URL} | issuers).items()
            },
            trust_domains={name: WorkloadEvidence(Path(file), limits) for name, file in bundles.items()},
        )

    def get_provider(self, subject: Subject) -> EvidenceProvider:
        """Return the provider for `subject`. Raises MalformedRequest ("unsupported") if there is none."""
        return self._providers.get_provider(subject)

    @property
    def can_send_mail(self) -> bool:
        """Whether an SMTP server is configured."""
        return self._mailer is not None

    async def send_mail(self, to: str, subject: str, text: str) -> None:
        """Send `text` to the address `to`. Raises Unavailable if no SMTP server accepts it."""
        if self._mailer is None:
            raise Unavailable("this index has no mail server (--smtp)", reason=Reason.MAIL)
        await self._mailer.send_mail(to, subject, text)

    async def prune_mail_codes(self) -> None:
        """Delete expired mail codes."""
        await self._index.db.run_write_transaction(
            _MAIL_LOCK, mail_code_store.delete_expired, self._index.clock()
        )

    async def aclose(self) -> None:
        """Close the fetcher's connections."""
        await self._fetcher.aclose()

    def _create_platform_provider(self, setting: str) -> PlatformEvidence:
        url, _, branch = setting.partition("#")
        url = url.rstrip("/")
        scheme, host, _ = parse_origin(url)
        if scheme != "https" and not is_loopback(host):
            raise ConfigurationError(f"--oidc-issuer: {url} must be https")
        default_branch = None if host == parse_origin(github.ISSUER_URL)[1] else "main"
        environments = self._index.settings.oidc_environments
        return PlatformEvidence(
            url, branch or default_branch, environments, self._fetcher, self._index.limits
        )


class _DatabaseCodeStore:
    """Stores mail codes in the database, so that any node can check them."""

    def __init__(self, index: Index) -> None:
        self._db, self._limits = index.db, index.limits

    async def add_code(self, code: bytes, claim: bytes, mailbox: bytes, now: float) -> float:
        return await self._db.run_write_transaction(
            _MAIL_LOCK, mail_code_store.insert_code, code, claim, mailbox, now, self._limits
        )

    async def remove_code(self, code: bytes) -> None:
        await self._db.run_write_transaction(_MAIL_LOCK, mail_code_store.delete_code, code)

    async def verify_code(self, code: bytes, claim: bytes, now: float) -> float | None:
        return await self._db.run_write_transaction(_MAIL_LOCK, mail_code_store.check_code, code, claim, now)


def _parse_name_value_pairs(settings: Iterable[str], name_pattern: str, usage: str) -> dict[str, str]:
    pairs = {}
    for setting in settings:
        name, _, value = (part.strip() for part in setting.partition("="))
        if not (value and re.fullmatch(name_pattern, name := name.lower())):
            raise ConfigurationError(f"{usage}, not {format_truncated_repr(setting)}")
        name = name.removeprefix("spiffe://").removesuffix("/")
        if name in pairs:
            raise ConfigurationError(f"{usage}, and {name} is given twice")
        pairs[name] = value
    return pairs
