"""The monotonic clock on which cache freshness depends."""

import sys
import threading
import time
from functools import partial

from firsthop.core.formatting import Clock

# Linux's CLOCK_MONOTONIC stops during system sleep, and so does time.monotonic on macOS.
if sys.platform == "linux":
    get_system_uptime: Clock = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
elif sys.platform == "darwin":
    get_system_uptime: Clock = partial(time.clock_gettime, time.CLOCK_MONOTONIC)
else:
    get_system_uptime: Clock = time.monotonic


def create_monotonic_clock(wall_clock: Clock) -> Clock:
    """Return a clock that never goes back, counts system sleep, and also follows a simulated `wall_clock`."""
    return get_system_uptime if wall_clock is time.time else _FollowingClock(wall_clock)


class _FollowingClock:
    """Advances by the real time elapsed or by the step of `wall_clock`, whichever is larger."""

    def __init__(self, wall_clock: Clock) -> None:
        self._wall_clock, self._lock = wall_clock, threading.Lock()
        self._uptime, self._wall_time = get_system_uptime(), wall_clock()
        self._now = self._wall_time

    def __call__(self) -> float:
        with self._lock:
            uptime, wall_time = get_system_uptime(), self._wall_clock()
            self._now += max(uptime - self._uptime, abs(wall_time - self._wall_time))
            self._uptime, self._wall_time = uptime, wall_time
            return self._now
