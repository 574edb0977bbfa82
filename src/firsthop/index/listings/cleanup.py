"""Deletes the data of ended listings while the catalogue plane, and so its jobs, are switched off."""

import asyncio

from firsthop.index.catalogue.builds import publish_catalogue
from firsthop.index.search.service import get_search_directory
from firsthop.index.servers.derivation import update_servers
from firsthop.index.services import Services
from firsthop.store import build_store


async def delete_ended_listings(services: Services) -> None:
    """Delete the entries of hidden listings, and update each existing copy of them. Raises Unavailable."""
    index = services.index
    await services.listing_updater.update_until_idle()
    await asyncio.to_thread(update_servers, index)
    if await index.db.run_read_transaction(build_store.get_build):
        await asyncio.to_thread(publish_catalogue, index)
    if get_search_directory(index).exists():
        await services.search_indexer.update_snapshot()
