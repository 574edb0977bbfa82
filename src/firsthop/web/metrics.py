"""Request metrics, aggregated over the workers of one node.

Each worker writes its own memory-mapped file, which every worker can read and a replacement worker
reuses. The multiprocess mode of prometheus-client would do the same, but it lowers resolve throughput
(see docs/performance.md).
"""

import fcntl
import itertools
import mmap
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

from firsthop.index.context import Index
from firsthop.index.settings import Settings

BUCKET_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0)
_SUM_INDEX = len(BUCKET_BOUNDS) + 1
# Layout of one series: "STATUS ROUTE\n", then a float64 count per bucket, then the sum of durations.
_LABEL_BYTES = 144
_SLOT_BYTES = _LABEL_BYTES + 8 * (_SUM_INDEX + 1)
_MAX_SERIES = 1024
FAILED_WRITES_SERIES = ("failed writes", 0)
"""The labels under which failed writes are counted. No request has them."""


def get_metrics_directory(settings: Settings) -> Path:
    """Return the directory of the metrics files of the server on `settings.port`."""
    return settings.data / f"metrics-{settings.port}"


class RequestMetrics:
    """A histogram of request durations for each route and status."""

    def __init__(self, index: Index) -> None:
        self._directory = get_metrics_directory(index.settings)
        self._directory.mkdir(exist_ok=True)
        self._memory = self._map_unlocked_file()
        self._series = dict(_iterate_series(self._memory))

    def record_request(self, route: str, status: int, seconds: float) -> None:
        """Count one request to the path template `route` that returned `status` after `seconds`."""
        values = self._series.get((route, status)) or self._add_series(route, status)
        values[bisect_left(BUCKET_BOUNDS, seconds)] += 1.0
        values[_SUM_INDEX] += seconds

    def record_failed_write(self) -> None:
        """Count one statement that was rejected because the database failed."""
        self.record_request(*FAILED_WRITES_SERIES, 0)

    def read_totals(self) -> dict[tuple[str, int], list[float]]:
        """Return the values of all workers by route and status: bucket counts, then the sum of durations."""
        totals: dict[tuple[str, int], list[float]] = {}
        for path in self._directory.glob("*"):
            for labels, values in _iterate_series(memoryview(path.read_bytes())):
                subtotals = totals.get(labels, itertools.repeat(0.0))
                totals[labels] = [a + b for a, b in zip(values, subtotals, strict=False)]
        return totals

    def _map_unlocked_file(self) -> memoryview:
        file_numbers = itertools.count()
        while True:
            with (self._directory / str(next(file_numbers))).open("a+b") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                # Avoid a sparse file: on a full disk, writing to an unallocated page raises SIGBUS.
                file.write(bytes(_MAX_SERIES * _SLOT_BYTES - file.tell()))
                file.flush()
                # mmap duplicates the file descriptor, so the lock is held until the process exits.
                return memoryview(mmap.mmap(file.fileno(), 0))

    def _add_series(self, route: str, status: int) -> memoryview[float]:
        offset, label = len(self._series) * _SLOT_BYTES, f"{status} {route}\n".encode()
        self._memory[offset : offset + len(label)] = label
        self._series = dict(_iterate_series(self._memory))
        return self._series[route, status]


def _iterate_series(memory: memoryview) -> Iterator[tuple[tuple[str, int], memoryview[float]]]:
    for offset in range(0, len(memory), _SLOT_BYTES):
        label, terminator, _ = bytes(memory[offset : offset + _LABEL_BYTES]).partition(b"\n")
        if not terminator:
            return
        status, _, route = label.decode().partition(" ")
        yield (route, int(status)), memory[offset + _LABEL_BYTES : offset + _SLOT_BYTES].cast("d")
