"""Trust-on-first-use key pins, one for each index. A pinned key changes only by an explicit user action."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from firsthop.client.discovery import fetch_discovery
from firsthop.client.state import get_file_stem, get_home_directory
from firsthop.core.errors import FileError, MalformedRequest, NotFound, Reason, Stale, Unverifiable
from firsthop.core.formatting import Clock, format_time, parse_time
from firsthop.core.keys import PublicKey
from firsthop.files import write_atomically
from firsthop.net.http import Fetcher

_MAX_REJECTED_KEYS = 20
_MAX_DOCUMENT_BYTES = 64 * 1024


class RejectedKey(msgspec.Struct, frozen=True, rename="camel"):
    """A key that an index presented instead of the pinned one, with the document that contained it."""

    key: str
    refused_at: str
    document: str


class Pin(msgspec.Struct, frozen=True, rename="camel"):
    """The pinned key of one index. Keys are base64, and times are RFC 3339."""

    index: str
    key: str
    pinned_at: str
    newest: str | None = None
    """The latest `generated_at` verified under this key."""
    successor: str | None = None
    refused: tuple[RejectedKey, ...] = ()

    @property
    def public_key(self) -> PublicKey:
        """The parsed pinned key."""
        return PublicKey.parse(self.key)

    @property
    def candidate_keys(self) -> list[str]:
        """The announced successor and the rejected keys, any of which the user may accept."""
        return list(
            dict.fromkeys(
                filter(None, [self.successor, *(rejected_key.key for rejected_key in self.refused)])
            )
        )


class BasePinStore(ABC):
    """Pinning rules, independent of storage. Each `index_url` must come from `normalize_index_url`."""

    clock: Clock = staticmethod(time.time)

    @abstractmethod
    def get_pin(self, index_url: str) -> Pin | None:
        """Return the pin for `index_url`, or None."""

    @abstractmethod
    def update_pin(self, index_url: str, transform: Callable[[Pin | None], Pin]) -> Pin:
        """Atomically store and return `transform(current pin)`."""

    def get_key(self, index_url: str) -> PublicKey | None:
        """Return the pinned key for `index_url`, or None."""
        pin = self.get_pin(index_url)
        return pin.public_key if pin else None

    def pin_if_absent(self, index_url: str, key: PublicKey) -> Pin:
        """Pin `key` unless `index_url` already has a pin. Return the stored pin."""
        return self.update_pin(index_url, lambda pin: pin or self._create_pin(index_url, key))

    def record_rejected_key(self, index_url: str, key: PublicKey, document: bytes) -> None:
        """Record the first `document` that presented `key`. Do nothing if `index_url` has no pin."""
        text = document[:_MAX_DOCUMENT_BYTES].decode(errors="replace")
        rejected_key = RejectedKey(key.base64, format_time(self.clock()), text)

        def append_rejected_key(pin: Pin) -> Pin:
            if key.base64 in (pin.key, *(recorded.key for recorded in pin.refused)):
                return pin
            return replace(pin, refused=(*pin.refused, rejected_key)[-_MAX_REJECTED_KEYS:])

        if self.get_pin(index_url):
            with suppress(FileError):  # The caller reports the key change, which matters more.
                self._update_existing_pin(index_url, append_rejected_key)

    def record_catalogue(
        self, index_url: str, key: PublicKey, generated_at: str, successor: str | None
    ) -> Pin:
        """Record `generated_at` and `successor` of a verified catalogue, pinning `key` if there is no pin.

        Raise Stale if `generated_at` is older than the recorded one.
        """

        def apply_catalogue(pin: Pin | None) -> Pin:
            pin = pin or self._create_pin(index_url, key)
            if pin.key != key.base64:
                return pin
            if pin.newest and parse_time(generated_at) < parse_time(pin.newest):
                raise Stale(
                    f"the catalogue is dated {generated_at}, but one of {pin.newest} was already verified: "
                    "this is a rollback",
                    reason=Reason.ROLLBACK,
                )
            return replace(pin, newest=generated_at, successor=successor)

        # Skip the lock and the write if the pin would not change.
        stored_pin = self.get_pin(index_url)
        return (
            stored_pin
            if stored_pin and apply_catalogue(stored_pin) == stored_pin
            else self.update_pin(index_url, apply_catalogue)
        )

    def accept_key(self, index_url: str, key: PublicKey | None = None) -> Pin:
        """Pin `key`, or the only candidate key if it is None.

        Raise NotFound if there is no candidate, and MalformedRequest if there are several.
        """

        def replace_key(pin: Pin | None) -> Pin:
            selected_key = key or _get_single_candidate_key(index_url, pin)
            if pin and pin.key == selected_key.base64:
                return pin
            return self._create_pin(index_url, selected_key)

        return self.update_pin(index_url, replace_key)

    def reset_newest_time(self, index_url: str) -> Pin:
        """Clear the rollback check, for an index restored from a backup. Raise NotFound if there is no
        pin.
        """
        return self._update_existing_pin(index_url, lambda pin: replace(pin, newest=None))

    def _create_pin(self, index_url: str, key: PublicKey) -> Pin:
        return Pin(index_url, key.base64, format_time(self.clock()))

    def _update_existing_pin(self, index_url: str, transform: Callable[[Pin], Pin]) -> Pin:
        def transform_existing_pin(pin: Pin | None) -> Pin:
            if pin is None:
                raise create_not_pinned_error(index_url)
            return transform(pin)

        return self.update_pin(index_url, transform_existing_pin)


class PinStore(BasePinStore):
    """Stores one JSON file for each index under `home`, and takes timestamps from `clock`."""

    def __init__(self, home: Path | None = None, clock: Clock = time.time) -> None:
        self._directory, self.clock = get_home_directory(home) / "pins", clock

    def get_pin(self, index_url: str) -> Pin | None:
        """Return the pin for `index_url`, or None. Raise Unverifiable if its file is damaged."""
        return _read_pin_file(self._get_pin_path(index_url))

    def list_pins(self) -> list[Pin]:
        """Return all pins, sorted by index URL. Raise Unverifiable if a file is damaged."""
        return sorted(
            filter(None, map(_read_pin_file, self._directory.glob("[!.]*.json"))), key=lambda pin: pin.index
        )

    def update_pin(self, index_url: str, transform: Callable[[Pin | None], Pin]) -> Pin:
        """Store and return `transform(current pin)`, under a lock shared with other processes.

        Raise FileError if the home directory cannot be written.
        """
        from filelock import FileLock

        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            with FileLock(self._directory / ".lock"):
                old_pin = self.get_pin(index_url)
                new_pin = transform(old_pin)
                if new_pin != old_pin:
                    with write_atomically(self._get_pin_path(index_url)) as file:
                        file.write(msgspec.json.format(msgspec.json.encode(new_pin)) + b"\n")
        except OSError as error:
            raise FileError(
                f"the pin of {index_url} cannot be stored in {self._directory} ({error.strerror}); set "
                "FIRSTHOP_HOME to a writable directory, or pass the index's key as --index-key",
                reason=Reason.FILE,
            ) from None
        return new_pin

    def delete_pin(self, index_url: str) -> None:
        """Delete the pin for `index_url`. Raise NotFound if there is none."""
        try:
            self._get_pin_path(index_url).unlink()
        except FileNotFoundError:
            raise create_not_pinned_error(index_url) from None

    def _get_pin_path(self, index_url: str) -> Path:
        return self._directory / f"{get_file_stem(index_url)}.json"


async def get_or_pin_key(
    fetcher: Fetcher,
    pins: BasePinStore,
    index_url: str,
    configured_key: PublicKey | None = None,
    headers: Mapping[str, str] | None = None,
    trusted: bool = True,
    replica_url: str | None = None,
) -> PublicKey:
    """Return `configured_key`, else the pinned key, else fetch the advertised key and pin it.

    `trusted` allows a private address. The key is fetched from `replica_url` if that is given.
    Raise NotFound if the host has no discovery document, and Unverifiable if that has no key.
    """
    if known_key := configured_key or pins.get_key(index_url):
        return known_key
    discovery, _ = await fetch_discovery(fetcher, replica_url or index_url, headers=headers, trusted=trusted)
    if discovery.key is None:
        raise Unverifiable(f"{index_url} advertises no key that could be pinned", reason=Reason.UNSIGNED)
    return pins.pin_if_absent(index_url, discovery.key).public_key


def create_not_pinned_error(index_url: str) -> NotFound:
    """Return the error for an `index_url` that has no pin."""
    return NotFound(f"no key is pinned for {index_url}", reason=Reason.NOT_PINNED)


def _get_single_candidate_key(index_url: str, pin: Pin | None) -> PublicKey:
    if pin is None:
        raise create_not_pinned_error(index_url)
    if not pin.candidate_keys:
        raise NotFound(f"{index_url} has presented no other key; to pin one, pass it as KEY")
    if len(pin.candidate_keys) > 1:
        raise MalformedRequest(
            f"{index_url} has presented several keys; pass one of {', '.join(pin.candidate_keys)}"
        )
    return PublicKey.parse(pin.candidate_keys[0])


def _read_pin_file(path: Path) -> Pin | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Pin)
    except FileNotFoundError, NotADirectoryError:
        return None
    except ValueError as error:
        # Treating a damaged pin as absent would trust whichever key is presented next.
        raise Unverifiable(
            f"the pin in {path} is damaged ({error}); delete it to pin the key again"
        ) from None
