"""The scheduled jobs of all enabled planes."""

import asyncio
from functools import partial

from firsthop.index.catalogue.jobs import create_catalogue_jobs
from firsthop.index.federation.jobs import create_federation_jobs
from firsthop.index.listings.cleanup import delete_ended_listings
from firsthop.index.mirrors.jobs import create_mirror_jobs
from firsthop.index.registry.jobs import create_registry_jobs
from firsthop.index.scheduler import Job
from firsthop.index.search.jobs import create_search_jobs
from firsthop.index.servers.tombstones import TombstonePurger
from firsthop.index.services import Services
from firsthop.store.change_capture import remove_abandoned_capture


def create_jobs(services: Services) -> list[Job]:
    """Return the jobs that the settings of `services.index` enable."""
    index = services.index
    jobs = create_registry_jobs(services) if index.settings.resolution else []
    if index.settings.resolution and index.settings.witnesses:
        submitter = services.witness_submitter
        jobs.append(Job("witnesses", index.limits.witness_interval, submitter.submit_checkpoint))
    if index.settings.catalogue:
        jobs += [
            *create_catalogue_jobs(index, services.sources),
            *create_mirror_jobs(services.mirrors),
            *create_federation_jobs(index, services.admission, services.crawler),
            *create_search_jobs(services.search_indexer),
            services.listing_updater.create_job(),
        ]
    else:
        jobs.append(Job("listing-cleanup", 5, partial(delete_ended_listings, services), per_node=True))
    return [
        *jobs,
        TombstonePurger(index).create_job(),
        Job(
            "clean up after move",
            60,
            lambda: asyncio.to_thread(remove_abandoned_capture, index.db),
            per_node=True,
        ),
    ]
