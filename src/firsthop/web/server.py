"""The supervisor process: validates the settings, and runs the HTTP workers and the jobs process."""

import logging
import multiprocessing
import resource
import shutil
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import msgspec
from granian.constants import SSLProtocols
from granian.http import HTTP2Settings
from granian.log import LogLevels
from granian.server import Server

from firsthop.core.errors import ConfigurationError, Problem
from firsthop.core.urls import normalize_index_url, parse_origin
from firsthop.index.context import Index
from firsthop.index.data_directory import open_data_directory, record_database_url
from firsthop.index.search.model_files import prepare_model
from firsthop.index.settings import Settings
from firsthop.store.server_lock import acquire_server_lock
from firsthop.store.sqlite import SqliteDatabase
from firsthop.web import logging_config, preflight, processes
from firsthop.web.metrics import get_metrics_directory

log = logging.getLogger(__name__)
_SHUTDOWN_TIMEOUT_SECONDS = 10
_MAX_OPEN_FILES = 65536


def run_server(settings: Settings, on_ready: Callable[[Index], None]) -> None:
    """Serve until SIGINT or SIGTERM, and call `on_ready` once a worker accepts connections.

    Raise ConfigurationError if `settings` are invalid, and Problem if the workers cannot start.
    """
    host = "127.0.0.1" if settings.host == "localhost" else settings.host.strip("[]")
    settings = msgspec.structs.replace(
        settings, host=host, port=preflight.check_listen_address(host, settings.port)
    )
    preflight.validate_settings(settings)
    if settings.search_model:
        settings = msgspec.structs.replace(settings, search_model=prepare_model(settings.search_model))
    _raise_open_file_limit()
    SqliteDatabase.is_server_process = True
    index = open_data_directory(settings, create=True)
    index.db.allocate_disk_reserve()
    preflight.validate_evidence_settings(index)
    with acquire_server_lock(index.db) as is_only_server:
        _apply_public_url(index, is_only_server)
        record_database_url(settings)
        index.db.close()
        _Supervisor(index, on_ready).run()


def _raise_open_file_limit() -> None:
    """Raise RLIMIT_NOFILE: one client's idle connections could exhaust the default of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    requested_limit = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, requested_limit), hard))


def _apply_public_url(index: Index, is_only_server: bool) -> None:
    """Store the public URL. Signatures cover it, so it must not change while another server is running."""
    configured_url, stored_url = index.settings.public_url, index.identity.url
    if not is_only_server and configured_url and normalize_index_url(configured_url) != stored_url:
        raise ConfigurationError(
            f"this index is running as {stored_url}: use that --public-url, or stop its servers first"
        )
    index.update_public_url(listening=is_only_server)


class _Supervisor:
    """Runs Granian in the main thread, and restarts the jobs process from a second thread."""

    def __init__(self, index: Index, on_ready: Callable[[Index], None]) -> None:
        self._index, self._settings, self._on_ready = index, index.settings, on_ready
        self._has_been_ready = False
        self._stop_requested = False
        self._workers_stopped = threading.Event()
        self._jobs_thread = threading.Thread(target=self._supervise_jobs)

    def run(self) -> None:
        metrics_directory = get_metrics_directory(self._settings)
        shutil.rmtree(metrics_directory, ignore_errors=True)
        try:
            self._supervise_workers()
        finally:
            self._workers_stopped.set()
            if self._jobs_thread.is_alive():
                self._jobs_thread.join()
            shutil.rmtree(metrics_directory, ignore_errors=True)
        log.info("stopped")

    def _supervise_workers(self) -> None:
        """Granian respawns a failed worker, but exits if it fails again within seconds. Restart it then."""
        load_worker: Callable[[], Any] = partial(processes.load_worker, self._settings)
        while not self._stop_requested:
            try:
                self._create_server().serve(target_loader=load_worker, wrap_loader=False)
                return
            except SystemExit:
                if not self._has_been_ready:
                    raise Problem("the workers could not start; the log above has the cause") from None

    def _create_server(self) -> Any:
        server = Server(
            "firsthop",
            address=self._settings.host,
            port=self._settings.port,
            workers=self._settings.workers,
            websockets=False,
            http2_settings=HTTP2Settings(max_headers_size=self._index.limits.request_bytes),
            ssl_cert=self._settings.tls_cert,
            ssl_key=self._settings.tls_key,
            ssl_protocol_min=SSLProtocols.tls12,
            respawn_failed_workers=True,
            workers_kill_timeout=_SHUTDOWN_TIMEOUT_SECONDS,
            log_level=LogLevels.warning,
            log_dictconfig=logging_config.LOGGING_CONFIG,
        )
        server.on_startup(self._handle_startup)
        return server

    def _handle_startup(self) -> None:
        """Granian calls this after it installs its signal handlers and before it spawns the workers."""
        for signal_number in signal.SIGINT, signal.SIGTERM:
            signal.signal(signal_number, partial(self._handle_stop_signal, signal.getsignal(signal_number)))
        if self._stop_requested:
            # The signal arrived during a restart, so only the previous server received it.
            signal.raise_signal(signal.SIGTERM)
        if self._jobs_thread.ident is None:
            self._jobs_thread.start()

    def _handle_stop_signal(self, granian_handler: Any, signal_number: int, frame: FrameType | None) -> None:
        self._stop_requested = True
        granian_handler(signal_number, frame)

    def _supervise_jobs(self) -> None:
        while not self._is_listening():
            if self._workers_stopped.wait(0.01):
                return
        self._has_been_ready = True
        if self._index.was_created:
            log.info("created an index in %s", self._settings.data)
        for warning in preflight.list_startup_warnings(self._settings, self._index.identity):
            log.warning(warning)
        with suppress(BrokenPipeError):
            self._on_ready(self._index)
        while not self._workers_stopped.is_set():
            self._run_jobs_process()
            self._workers_stopped.wait(1)

    def _is_listening(self) -> bool:
        address = parse_origin(self._settings.listen_url)[1:]
        with suppress(OSError), socket.create_connection(address, timeout=1):
            return True
        return False

    def _run_jobs_process(self) -> None:
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=processes.run_jobs, args=(self._settings,))
        process.start()
        while process.is_alive() and not self._workers_stopped.is_set():
            self._workers_stopped.wait(0.1)
        if not self._stop_requested and not process.is_alive():
            log.error("the jobs process ended with status %s; starting another", process.exitcode)
        process.terminate()
        process.join(_SHUTDOWN_TIMEOUT_SECONDS / 5)
        process.kill()
        process.join()
