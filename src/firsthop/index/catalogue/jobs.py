"""Scheduled jobs for the local catalogue."""

import asyncio
import logging

from firsthop.index.catalogue.builds import DATED_AHEAD_WARNING, is_dated_ahead, publish_catalogue
from firsthop.index.catalogue.sources import SourceManager
from firsthop.index.context import Index
from firsthop.index.scheduler import Job
from firsthop.index.servers.derivation import update_servers
from firsthop.store.entry_writer import purge_deleted_origins

log = logging.getLogger(__name__)


def _publish_and_check_timestamp(index: Index) -> None:
    if is_dated_ahead(index, publish_catalogue(index)):
        log.warning(DATED_AHEAD_WARNING)


def create_catalogue_jobs(index: Index, sources: SourceManager) -> list[Job]:
    """Return the jobs that publish the catalogue, delete removed peers' entries and refresh its sources."""
    return [
        # Also recovers from a command that crashed between storing entries and publishing them.
        # It needs no lease: it only reads unless a build is due.
        Job(
            "catalogue-publish",
            5,
            lambda: asyncio.to_thread(_publish_and_check_timestamp, index),
            per_node=True,
        ),
        Job("catalogue-purge", 5, lambda: asyncio.to_thread(purge_deleted_origins, index.db), per_node=True),
        Job("catalogue-servers", 5, lambda: asyncio.to_thread(update_servers, index), per_node=True),
        Job("catalogue-sources", 5, sources.refresh_due_sources),
    ]
