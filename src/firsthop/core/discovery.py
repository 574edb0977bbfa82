"""Federation formats: the discovery document (section 2 of the draft) and peer announcements.

Both are accepted with the draft's member names and with those that deployed hubs use.
"""

import base64
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from firsthop.core import strict_json
from firsthop.core.errors import MalformedRequest, Reason, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.keys import PrivateKey, PublicKey
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.core.urls import DEPLOYED_DISCOVERY_PATH, normalize_index_url, normalize_url, parse_origin

SIGNATURE_PROFILE = "ed25519-pipe-2"
SERVED_VERSION = "v2"
SUPPORTED_VERSIONS = ("v1", "v2")
CATALOGUE_PATH = "/catalogue"
DEPLOYED_CATALOGUE_PATH = "/ai-market/v2/manifest"
ANNOUNCE_PATH = "/ai-market/v2/federation/announce"

_Url = Annotated[str, msgspec.Meta(max_length=1024)]


class DiscoveryDocument(msgspec.Struct, frozen=True, kw_only=True):
    """A parsed discovery document. It is unsigned, so none of its fields is verified."""

    name: str
    protocol_versions: list[str]
    catalogue_url: str | None
    profile: str
    key: PublicKey | None
    """None if absent, or if `profile` is unsupported and the key encoding is therefore unknown."""
    successor: PublicKey | None
    peers: list[str]
    """Normalized base URLs."""
    document: dict[str, Any]
    body: bytes

    def require_catalogue_url(self) -> str:
        """Return the normalized catalogue URL.

        Raise Unverifiable if it is missing or invalid, or the protocol version or profile is unsupported.
        """
        if not set(self.protocol_versions) & set(SUPPORTED_VERSIONS):
            versions = self.protocol_versions
            raise Unverifiable(
                f"the index serves {format_truncated_repr(versions) if versions else 'no catalogue'}; "
                "the supported protocol versions are v1 and v2",
                reason=Reason.UNKNOWN_VERSION,
            )
        if self.profile != SIGNATURE_PROFILE:
            raise Unverifiable(
                f"the signature profile is {format_truncated_repr(self.profile)}; "
                f"only {SIGNATURE_PROFILE} is supported",
                reason=Reason.UNKNOWN_PROFILE,
            )
        if self.catalogue_url is None:
            raise _build_discovery_error("it has no catalogue_url")
        try:
            return normalize_url(self.catalogue_url)
        except MalformedRequest as error:
            raise _build_discovery_error(f"catalogue_url: {error}") from None


class _DiscoveryMembers(msgspec.Struct):
    name: str
    protocol_versions: list[str]
    catalogue_url: str | None = None
    manifest_url: str | None = None
    signer_public_key: str | None = None
    signature_profile: str | None = None


def parse_discovery(body: bytes, limits: Limits = DEFAULT_LIMITS) -> DiscoveryDocument:
    """Parse `body`, ignoring unknown members and invalid optional ones. Raise Unverifiable if invalid."""
    try:
        document, _ = strict_json.decode_document(body, limits.json_depth)
        members = msgspec.convert(document, _DiscoveryMembers)
        profile = SIGNATURE_PROFILE if members.signature_profile is None else members.signature_profile
        encoded_key = members.signer_public_key
        key = PublicKey.parse(encoded_key) if encoded_key and profile == SIGNATURE_PROFILE else None
    except (ValueError, MalformedRequest) as error:
        raise _build_discovery_error(str(error)) from None
    # signature_profile is optional only in the deployed format, which manifest_url identifies.
    if key and members.signature_profile is None and members.manifest_url is None:
        raise _build_discovery_error("it has a signer_public_key but no signature_profile")
    return DiscoveryDocument(
        name=members.name,
        protocol_versions=members.protocol_versions,
        catalogue_url=members.catalogue_url or members.manifest_url,
        profile=profile,
        key=key,
        successor=parse_optional_key(document.get("successor_public_key")),
        peers=_parse_peer_urls(document.get("peers")),
        document=document,
        body=body,
    )


def parse_optional_key(value: object) -> PublicKey | None:
    """Return the public key that the JSON value `value` encodes, or None if it is not a valid key."""
    try:
        return PublicKey.parse(value) if isinstance(value, str) else None
    except MalformedRequest:
        return None


def _parse_peer_urls(peers: object) -> list[str]:
    peer_urls = []
    for peer in peers if isinstance(peers, list) else ():
        url = peer.get("url") if isinstance(peer, dict) else peer
        if isinstance(url, str) and "://" in url:
            with suppress(MalformedRequest):
                peer_urls.append(normalize_index_url(url))
    return list(dict.fromkeys(peer_urls))


def _build_discovery_error(cause: str) -> Unverifiable:
    return Unverifiable(f"the discovery document is not valid: {cause}", reason=Reason.BAD_DISCOVERY)


class AnnouncementSignature(msgspec.Struct, frozen=True, omit_defaults=True):
    """The `signature` member of an announcement."""

    value: str
    algorithm: str | None = None
    public_key: str | None = None


class Announcement(msgspec.Struct, frozen=True, omit_defaults=True):
    """A request by an index to be added as a peer.

    `hub_url` and `well_known_url` are the deployed names of `index_url` and `discovery_url`.
    """

    index_url: _Url | None = None
    discovery_url: _Url | None = None
    hub_url: _Url | None = None
    well_known_url: _Url | None = None
    hub_name: str | None = None
    capabilities_count: Annotated[int, msgspec.Meta(ge=0)] = 0
    signer_public_key: str | None = None
    signature: AnnouncementSignature | None = None


class Acknowledgement(msgspec.Struct, frozen=True):
    """The response to an announcement."""

    acknowledged: bool
    peer_added: bool = False
    status: str = "known"
    """Either "known", or "pending" for a new peer."""


class VerifiedAnnouncement(msgspec.Struct, frozen=True):
    """The normalized index URL of a valid announcement, and its signer if it was signed."""

    url: str
    signer: PublicKey | None
    """Never used for admission, because an announcement can be replayed."""


def sign_announcement(url: str, name: str, count: int, key: PrivateKey) -> Announcement:
    """Return an announcement, signed with `key`, of the index `name` at `url` with `count` entries."""
    # One signature covers both sets of member names, and deployed hubs read only the deployed path.
    discovery_url = url + DEPLOYED_DISCOVERY_PATH
    value = base64.b64encode(key.sign(_build_announcement_message(url, discovery_url, count))).decode()
    signature = AnnouncementSignature(value, "ed25519", key.public.base64)
    return Announcement(
        url, discovery_url, url, discovery_url, name[:128], count, key.public.base64, signature
    )


def verify_announcement(announcement: Announcement) -> VerifiedAnnouncement:
    """Validate the URLs of `announcement`, and verify its signature if it includes a public key.

    Raise MalformedRequest for a missing or inconsistent URL, and Unverifiable for an invalid signature.
    """
    url = _get_aliased_member(announcement, "index_url", "hub_url")
    discovery_url = _get_aliased_member(announcement, "discovery_url", "well_known_url")
    if not url:
        raise MalformedRequest("an announcement needs index_url (or hub_url)")
    if not discovery_url and not announcement.hub_url:
        raise MalformedRequest("an announcement needs discovery_url (or well_known_url)")
    message = _build_announcement_message(url, discovery_url, announcement.capabilities_count)
    signer = _verify_announcement_signature(announcement, message)
    if parse_origin(discovery_url or url) != parse_origin(url):
        raise MalformedRequest(
            f"discovery_url {format_truncated_repr(discovery_url)} is not at the origin of "
            f"{format_truncated_repr(url)}"
        )
    return VerifiedAnnouncement(normalize_index_url(url), signer)


def _get_aliased_member(announcement: Announcement, name: str, alias: str) -> str:
    value, alias_value = getattr(announcement, name), getattr(announcement, alias)
    if value and alias_value and value != alias_value:
        raise MalformedRequest(f"{name} and {alias} are aliases, but their values differ")
    return value or alias_value or ""


def _build_announcement_message(url: str, discovery_url: str, entry_count: int) -> bytes:
    return f"hub_url:{url}|well_known_url:{discovery_url}|capabilities_count:{entry_count}".encode()


def _verify_announcement_signature(announcement: Announcement, message: bytes) -> PublicKey | None:
    signature = announcement.signature
    if signature is None or not (encoded_key := announcement.signer_public_key or signature.public_key):
        return None
    raw_signature = decode_signature_value(signature.value)
    key = PublicKey.parse(encoded_key)
    key.verify(message, raw_signature)
    return key


def decode_signature_value(value: Any) -> bytes:
    """Decode the base64 `value` member of a signature object. Raise Unverifiable if it is invalid."""
    try:
        return base64.b64decode(value, validate=True)
    except TypeError, ValueError:
        raise Unverifiable("the signature's value is not base64", reason=Reason.BAD_SIGNATURE) from None
