"""Entry points of the server's child processes: the HTTP workers and the low-priority jobs process."""

import asyncio
import logging.config
import os
import signal
import time
from typing import TYPE_CHECKING

from firsthop.core.errors import Unavailable
from firsthop.index.child_process import start_parent_watchdog
from firsthop.index.context import Index
from firsthop.index.settings import Settings
from firsthop.store.sqlite import SqliteDatabase
from firsthop.web import logging_config

if TYPE_CHECKING:
    from firsthop.web.app import Worker

log = logging.getLogger(__name__)


def load_worker(settings: Settings) -> Worker:
    """Return the RSGI application. Granian calls this in each worker process."""
    from firsthop.web.app import Worker

    return Worker(_open_index(settings))


def run_jobs(settings: Settings) -> None:
    """Run the scheduled jobs until SIGTERM."""
    os.nice(10)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.config.dictConfig(logging_config.LOGGING_CONFIG)
    asyncio.run(_run_scheduler(_open_index(settings)))


async def _run_scheduler(index: Index) -> None:
    from firsthop.index.jobs import create_jobs
    from firsthop.index.scheduler import Scheduler
    from firsthop.index.services import Services

    services = Services(index)
    scheduler_task = asyncio.ensure_future(Scheduler(index).run_forever(create_jobs(services)))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, scheduler_task.cancel)
    await asyncio.wait([scheduler_task])
    await services.aclose()


def _open_index(settings: Settings) -> Index:
    """Open the index, retrying while the database is unavailable: a respawn can happen during an outage."""
    start_parent_watchdog()  # an orphaned worker would keep the port bound
    SqliteDatabase.is_server_process = True
    while True:
        try:
            return Index(settings)
        except Unavailable as problem:
            log.warning("waiting to start: %s", problem)
            time.sleep(1)
