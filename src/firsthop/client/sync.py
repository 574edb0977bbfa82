"""Synchronous wrappers that run the asynchronous clients on a background event loop."""

import asyncio
import functools
import os
import selectors
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, Concatenate, Protocol, Self


class ForkAware(Protocol):
    """An object with state that a forked child process must not share with its parent."""

    def reset_after_fork(self) -> None:
        """Discard that state. Called in the child process."""


fork_aware_objects: weakref.WeakSet[ForkAware] = weakref.WeakSet()

_loop_threads: weakref.WeakSet[_LoopThread] = weakref.WeakSet()
# Orders the submission of calls against close() and against os.fork().
_lifecycle_lock = threading.RLock()
# In a forked child, the parent's transports and tasks, which would log warnings if garbage-collected.
_inherited_objects: list[object] = []


class _LoopThread:
    """An event loop that runs in a daemon thread."""

    def __init__(self) -> None:
        # Not epoll: a forked child shares that with its parent, and could not close its loop safely.
        self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        self._runner = asyncio.Runner(
            loop_factory=functools.partial(asyncio.SelectorEventLoop, self._selector)
        )
        self.loop = self._runner.get_loop()
        self._stop_event, self._is_closing = asyncio.Event(), False
        self.start_thread()
        _loop_threads.add(self)

    def start_thread(self) -> None:
        """Run the loop in a new thread, unless it is closed."""
        if not self.loop.is_closed():
            self._thread = threading.Thread(target=self._run_loop, name="firsthop-client", daemon=True)
            self._thread.start()

    def stop_thread(self) -> None:
        """End the thread. Pending tasks continue after `start_thread`."""
        with suppress(RuntimeError):  # the loop is already closed
            self.loop.call_soon_threadsafe(self._stop_event.set)
        # The garbage collector can call close() in the loop's own thread.
        if self._thread is not threading.current_thread():
            self._thread.join()

    def close(self) -> None:
        """Cancel the pending tasks, close the connections and the loop, and end the thread."""
        self._is_closing = True
        self.stop_thread()

    def close_in_child(self) -> None:
        """Close a forked child's copy of the loop. Running it would read from the parent's sockets."""
        if not self.loop.is_closed():
            _inherited_objects.extend([*self._selector.get_map().values(), *asyncio.all_tasks(self.loop)])
            self.loop.close()

    def _run_loop(self) -> None:
        self.loop.run_until_complete(self._stop_event.wait())
        self._stop_event.clear()
        if self._is_closing:
            self._runner.close()


class LoopRunner:
    """Runs coroutines for any number of threads on one event loop, whose thread starts at the first call.

    The loop is closed by `close`, by garbage collection of the runner, or at interpreter exit.
    """

    def __init__(self) -> None:
        self._loop_thread: _LoopThread | None = None
        self.closed = False

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Return the result of `coroutine`. Raise RuntimeError if the runner is closed first."""
        with _lifecycle_lock:
            if self.closed:
                coroutine.close()
                raise RuntimeError("this client is closed")
            future = asyncio.run_coroutine_threadsafe(coroutine, self._get_loop())
        try:
            return future.result()
        except CancelledError:
            raise RuntimeError("this client was closed during the call") from None
        finally:
            future.cancel()  # has an effect only if the wait was interrupted, as by KeyboardInterrupt

    def close(self) -> None:
        """Cancel the calls in progress, and close the loop and its connections."""
        with _lifecycle_lock:
            self.closed = True
        if self._loop_thread:
            self._loop_thread.close()

    def _get_loop(self) -> asyncio.AbstractEventLoop:
        # An open runner's loop is closed in a forked child, and in a late atexit handler.
        if self._loop_thread is None or self._loop_thread.loop.is_closed():
            self._loop_thread = _LoopThread()
            weakref.finalize(self, self._loop_thread.close)
        return self._loop_thread.loop


class SyncClient[Client]:
    """Base class of the synchronous wrappers around an asynchronous `client`. Threads may share one."""

    def __init__(self, client: Client) -> None:
        self._client, self._runner = client, LoopRunner()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections and end the background thread. Calls in progress raise RuntimeError."""
        self._runner.close()


def create_sync_method[Client, **P, T](
    method: Callable[Concatenate[Client, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[SyncClient[Client], P], T]:
    """Return a SyncClient method that calls the asynchronous `method` and waits for its result."""

    @functools.wraps(method)
    def call_method(self: SyncClient[Client], /, *arguments: P.args, **options: P.kwargs) -> T:
        return self._runner.run(method(self._client, *arguments, **options))

    return call_method


def _stop_threads_before_fork() -> None:
    # Otherwise the child could inherit a lock that a loop thread holds, and deadlock.
    _lifecycle_lock.acquire()
    for loop_thread in list(_loop_threads):
        loop_thread.stop_thread()


def _restart_threads_in_parent() -> None:
    try:
        for loop_thread in list(_loop_threads):
            loop_thread.start_thread()
    finally:
        _lifecycle_lock.release()


def _reset_state_in_child() -> None:
    _lifecycle_lock.release()
    for loop_thread in list(_loop_threads):
        loop_thread.close_in_child()
    for fork_aware_object in list(fork_aware_objects):
        fork_aware_object.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_stop_threads_before_fork,
        after_in_parent=_restart_threads_in_parent,
        after_in_child=_reset_state_in_child,
    )
