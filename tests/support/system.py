"""System dependencies of the tests, polling, and a fake clock."""

import os
import shutil
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def skip_or_fail(reason):
    """Skip the test, or fail it if FIRSTHOP_TESTS_MUST_RUN is set, as it is in CI."""
    (pytest.fail if os.environ.get("FIRSTHOP_TESTS_MUST_RUN") else pytest.skip)(reason)


def require_program(name, *directories):
    """Return the path of the executable `name`, searching PATH and then `directories`."""
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", *map(str, directories)])
    return shutil.which(name, path=path) or skip_or_fail(f"needs the program {name}")


def require_peer(name):
    """Return the bin directory of the implementation installed from tests/peers/NAME.txt."""
    directory = Path(os.environ.get("FIRSTHOP_TESTS_PEERS", ROOT / ".venv" / "peers")) / name / "bin"
    return directory if directory.exists() else skip_or_fail(f"needs the peer {name}: run `./run peers`")


def require_shared_file(relative_path):
    """Return the path of a public test data file in ../shared, which is outside the checkout."""
    path = ROOT.parent / "shared" / relative_path
    if not path.exists():
        skip_or_fail(f"needs the public test data ../shared/{relative_path}")
    return path


def wait_until(probe, timeout_seconds=30):
    """Poll `probe()` and return its first truthy result. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout_seconds} s"
        time.sleep(0.05)
    return value


class FakeClock:
    """A clock that starts at the current time and changes only through `advance`."""

    def __init__(self):
        self.now = time.time()

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds
