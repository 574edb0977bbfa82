"""An append-only sequence that moves from memory to a temporary file when it grows."""

import os
import struct
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO

import msgspec

from firsthop.core.limits import MB

_MAX_BUFFER_BYTES = 1 * MB
_LENGTH = struct.Struct("<Q")


class Spool[T]:
    """Values of `item_type`, which msgspec can encode. The file is deleted with the spool.

    `append` raises OSError if the temporary file cannot be written.
    """

    def __init__(self, item_type: type[T]) -> None:
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(item_type).decode
        self._file: IO[bytes] | None = None
        self._chunk_sizes: list[int] = []
        self._buffer = bytearray()
        self._item_count = 0

    def append(self, item: T) -> None:
        """Add `item` at the end."""
        encoded = self._encode(item)
        self._buffer += _LENGTH.pack(len(encoded)) + encoded
        self._item_count += 1
        if len(self._buffer) >= _MAX_BUFFER_BYTES:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed by the finalizer
                weakref.finalize(self, self._file.close)
            self._file.write(self._buffer)
            self._file.flush()
            self._chunk_sizes.append(len(self._buffer))
            self._buffer = bytearray()

    def __len__(self) -> int:
        return self._item_count

    def __contains__(self, item: object) -> bool:
        return any(item == stored for stored in self)

    def __iter__(self) -> Iterator[T]:
        offset = 0
        for size in self._chunk_sizes:
            assert self._file is not None
            yield from self._decode_chunk(os.pread(self._file.fileno(), size, offset))
            offset += size
        yield from self._decode_chunk(bytes(self._buffer))

    def _decode_chunk(self, chunk: bytes) -> Iterator[T]:
        end = 0
        while end < len(chunk):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(chunk, end)[0]
            yield self._decode(chunk[start:end])
