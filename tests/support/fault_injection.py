"""Inspection of a server's child processes, and a TCP proxy that simulates a network partition."""

import asyncio
import os
import threading
from contextlib import suppress
from pathlib import Path

from tests.support.system import skip_or_fail, wait_until


def get_child_pids(server):
    """Return the PIDs of the server's workers and of its jobs process, as two lists."""
    if not Path("/proc/self/task").exists():
        skip_or_fail("needs Linux's /proc")
    pid, workers, jobs = server.process.pid, [], []
    for children_file in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, children_file.read_text().split()):
                if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes():
                    # The supervisor's main thread starts the workers, and another thread the jobs.
                    (workers if children_file.parent.name == str(pid) else jobs).append(child)
    return workers, jobs


def wait_for_jobs_process(server, excluded_pid=None):
    return wait_until(lambda: next((pid for pid in get_child_pids(server)[1] if pid != excluded_pid), None))


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class TcpProxy:
    """Forwards a loopback port. While traffic is blocked, connections stall without being refused."""

    def __init__(self, upstream_port):
        self._upstream_port, self._forwarding = upstream_port, asyncio.Event()
        self._started, self._stop = threading.Event(), asyncio.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run_server()))

    def __enter__(self):
        self._thread.start()
        self._started.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def block_traffic(self):
        self._forwarding.clear()

    def resume_traffic(self):
        self._loop.call_soon_threadsafe(self._forwarding.set)

    async def _run_server(self):
        self._loop = asyncio.get_running_loop()
        self._forwarding.set()
        server = await asyncio.start_server(self._handle_connection, "127.0.0.1", 0)
        self.port = server.sockets[0].getsockname()[1]
        self._started.set()
        await self._stop.wait()
        server.close()
        server.abort_clients()
        await server.wait_closed()

    async def _handle_connection(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            await self._forwarding.wait()
            upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", self._upstream_port)
            await asyncio.gather(
                self._forward_stream(reader, upstream_writer), self._forward_stream(upstream_reader, writer)
            )

    async def _forward_stream(self, reader, writer):
        try:
            while data := await reader.read(65536):
                await self._forwarding.wait()
                writer.write(data)
            await self._forwarding.wait()
        finally:
            writer.close()


def get_iteration_count(quick, full):
    """Return `full` if FIRSTHOP_TESTS_FULL is set, and otherwise `quick`."""
    return full if os.environ.get("FIRSTHOP_TESTS_FULL") else quick
