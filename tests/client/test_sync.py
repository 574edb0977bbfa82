"""The synchronous clients with threads, a running event loop, SIGINT, fork and no call to close()."""

import asyncio
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from firsthop.client.sync import LoopRunner
from tests.support.registry_simulator import RegistrySimulator, create_card

SCRIPT_PRELUDE = """
import asyncio, gc, os, signal, sys, threading
from pathlib import Path
from firsthop import AsyncResolver, NetworkPolicy, Policy, Resolver
from firsthop.client.sync import LoopRunner

network = NetworkPolicy(ca_file=Path(sys.argv[1]), dns=sys.argv[2], connect_to=(sys.argv[3],))
def create_resolver(resolver_class=Resolver):
    return resolver_class("https://index.example", network=network)
SUBJECT = "orders@moon.example"
"""


@pytest.fixture
def run_script(sandbox, clock):
    """Runs Python source with all warnings enabled, requires an empty stderr, and returns stdout's words."""
    sandbox.site.put("https://cards.example/orders.json", create_card())
    registry = RegistrySimulator(sandbox, clock)
    registry.publish_binding("orders@moon.example", "https://cards.example/orders.json")

    def run_source(source, *interpreter_options):
        network = sandbox.network
        command = [sys.executable, "-Wdefault", *interpreter_options, "-c", SCRIPT_PRELUDE + source]
        process = subprocess.run(
            [*command, network.ca_file, network.dns, *network.connect_to],
            env=os.environ | {"SSL_CERT_FILE": os.devnull},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert (process.returncode, process.stderr) == (0, "")
        return process.stdout.split()

    return run_source


@pytest.fixture
def runner():
    with closing(LoopRunner()) as loop_runner:
        yield loop_runner


async def get_loop_thread():
    return threading.current_thread()


def test_calls_from_many_threads_run_concurrently_on_one_loop(runner):
    barrier = asyncio.Barrier(8)

    async def wait_at_barrier(number):
        await barrier.wait()
        return number, threading.current_thread()

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda number: runner.run(wait_at_barrier(number)), range(800)))
    assert [number for number, _ in results] == list(range(800))
    assert len({thread for _, thread in results}) == 1


def test_close_ends_the_thread(runner):
    thread = runner.run(get_loop_thread())
    runner.close()
    assert not thread.is_alive()


def test_garbage_collection_ends_the_thread():
    thread = LoopRunner().run(get_loop_thread())
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


async def test_runner_works_inside_a_running_loop(runner):
    assert runner.run(asyncio.sleep(0.01, "done")) == "done"
    runner.close()
    assert runner.closed


def test_exception_propagates_and_closed_runner_rejects_calls(runner):
    with pytest.raises(TimeoutError):
        runner.run(asyncio.wait_for(asyncio.Event().wait(), 0))
    runner.close()
    with pytest.raises(RuntimeError, match="closed"):
        runner.run(asyncio.sleep(0))


def test_close_interrupts_a_call_in_another_thread(runner):
    started = threading.Event()

    async def wait_forever():
        started.set()
        await asyncio.Event().wait()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(runner.run, wait_forever())
        started.wait(60)
        runner.close()
        assert "was closed" in str(future.exception(60))


def test_sigint_cancels_only_the_main_threads_call(run_script):
    output = run_script("""
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
runner, started, cancelled = LoopRunner(), asyncio.Event(), asyncio.Event()
async def wait_for_cancellation():
    started.set()
    await cancelled.wait()
    return "other"
async def send_sigint():
    await started.wait()
    await asyncio.sleep(0.2)
    os.kill(os.getpid(), signal.SIGINT)
    try:
        await asyncio.sleep(1000)
    finally:
        cancelled.set()
results = []
thread = threading.Thread(target=lambda: results.append(runner.run(wait_for_cancellation())))
thread.start()
try:
    runner.run(send_sigint())
except KeyboardInterrupt:
    print("interrupted")
thread.join()
print(*results, signal.getsignal(signal.SIGINT) is signal.default_int_handler)

async def run_notebook_cell():
    try:
        runner.run(send_sigint())
    except KeyboardInterrupt:
        print("again")
loop = asyncio.new_event_loop()
loop.run_until_complete(run_notebook_cell())
loop.close()
""")
    assert output == ["interrupted", "other", "True", "again"]


def test_forked_child_resolves_without_affecting_the_parents_connections(run_script):
    output = run_script(
        """
resolver = create_resolver()
resolver.resolve(SUBJECT)
if not (child_pid := os.fork()):
    print(resolver.resolve(SUBJECT).endpoint.protocol, flush=True)
    resolver.close()
    gc.collect()
    os._exit(0)
print(os.waitpid(child_pid, 0)[1], resolver.resolve(SUBJECT, policy=Policy(paths="registry-only")).signed)
""",
        "-Wignore::DeprecationWarning",
    )
    assert output == ["a2a", "0", "True"]


def test_fork_stops_the_thread_and_the_parents_pending_call_completes(run_script):
    output = run_script(
        """
runner, started, released, results = LoopRunner(), threading.Event(), asyncio.Event(), []
async def get_loop_thread():
    return threading.current_thread()
async def wait_for_release():
    started.set()
    return await released.wait()
async def release_call():
    released.set()
loop_thread = runner.run(get_loop_thread())
caller = threading.Thread(target=lambda: results.append(runner.run(wait_for_release())))
caller.start()
started.wait()
if not (child_pid := os.fork()):
    print(runner.run(asyncio.sleep(0, "child")), flush=True)
    gc.collect()
    os._exit(0)
print(os.waitpid(child_pid, 0)[1], loop_thread.is_alive())
runner.run(release_call())
caller.join()
print(*results)
""",
        "-Wignore::DeprecationWarning",
    )
    assert output == ["child", "0", "False", "True"]


def test_unclosed_resolvers_emit_no_warning(run_script):
    output = run_script("""
print(create_resolver().resolve(SUBJECT).signed)
gc.collect()
resolver, async_resolver = create_resolver(), create_resolver(AsyncResolver)
async def main():
    print(create_resolver().resolve(SUBJECT).signed, (await async_resolver.resolve(SUBJECT)).signed)
    gc.collect()
asyncio.run(main())
print(resolver.resolve(SUBJECT).signed, asyncio.run(async_resolver.resolve(SUBJECT, fetch=False)).signed)
""")
    assert output == ["True"] * 5


def test_blocked_getaddrinfo_does_not_delay_exit(run_script):
    output = run_script("""
import socket, time
from firsthop import Unavailable
socket.getaddrinfo = lambda *_, **__: time.sleep(1000)
resolver = Resolver("https://index.example", policy=Policy(paths="registry-only"), timeout=0.5)
try:
    resolver.resolve(SUBJECT)
except Unavailable as error:
    print(error.reason)
""")
    assert output == ["timeout"]
