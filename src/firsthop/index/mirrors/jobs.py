"""Scheduled jobs for mirrors."""

import asyncio

from firsthop.index.mirrors.manager import MirrorManager
from firsthop.index.scheduler import Job


def create_mirror_jobs(mirrors: MirrorManager) -> list[Job]:
    """Return the jobs that refresh `mirrors`, and that give precedence to local names."""
    return [
        Job("mirror-refresh", 5, mirrors.refresh_due_mirrors),
        Job("mirror-names", 5, lambda: asyncio.to_thread(mirrors.reconcile_names)),
    ]
