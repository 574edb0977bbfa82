"""Selects the evidence provider for a subject."""

from collections.abc import Mapping
from typing import NoReturn

from firsthop.core.errors import MalformedRequest, Reason
from firsthop.core.keys import parse_did_key
from firsthop.core.limits import Limits
from firsthop.core.subjects import Subject
from firsthop.evidence.did import DidKeyEvidence, DidWebEvidence
from firsthop.evidence.domain import DomainEvidence
from firsthop.evidence.model import EvidenceProvider
from firsthop.net.http import Fetcher


class EvidenceProviders:
    """The configured evidence providers, by subject type."""

    def __init__(
        self,
        fetcher: Fetcher,
        limits: Limits,
        *,
        email: EvidenceProvider | None = None,
        platforms: Mapping[str, EvidenceProvider] | None = None,
        trust_domains: Mapping[str, EvidenceProvider] | None = None,
    ) -> None:
        """Register `email`, `platforms` by name, and SPIFFE `trust_domains` by name.

        The domain and DID providers need no configuration, so they are also available to clients.
        """
        self._domain, self._email = DomainEvidence(fetcher, limits), email
        self._did_methods: dict[str, EvidenceProvider] = {
            "key": DidKeyEvidence(limits),
            "web": DidWebEvidence(fetcher, limits),
        }
        self._platforms, self._trust_domains = platforms or {}, trust_domains or {}

    def get_provider(self, subject: Subject) -> EvidenceProvider:
        """Return the provider for `subject`. Raise MalformedRequest with Reason.UNSUPPORTED if none."""
        anchor = subject.anchor
        match anchor.type:
            case "domain":
                return self._domain
            case "email":
                return self._email or _raise_unsupported(
                    "this index has no mail server (--smtp), so it cannot prove a mailbox"
                )
            case "did":
                method = anchor.name.split(":")[1]
                if method == "key":
                    parse_did_key(anchor.name)
                return self._did_methods.get(method) or _raise_unsupported(
                    f"the DID method {method} is unsupported: only did:key and did:web can be proved"
                )
            case "platform":
                platform = anchor.name.partition(":")[0]
                return self._platforms.get(platform) or _raise_unsupported(
                    f"this index has no issuer for the platform {platform} (--oidc-issuer); "
                    f"configured platforms: {', '.join(self._platforms) or 'none'}"
                )
            case "workload":
                trust_domain = anchor.name.split("/")[2]
                return self._trust_domains.get(trust_domain) or _raise_unsupported(
                    f"this index has no bundle for the trust domain {trust_domain} (--spiffe-bundle)"
                )
        return _raise_unsupported(
            f"{anchor} names no domain (unlike urn:air:example.com:name), so it cannot be proved. "
            "Only the index's operator can attest it, with `firsthop bindings import`"
        )


def _raise_unsupported(detail: str) -> NoReturn:
    raise MalformedRequest(detail, reason=Reason.UNSUPPORTED)
