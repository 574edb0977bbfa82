"""An in-process index whose peers are on the sandbox's web host."""

import asyncio

import msgspec

from firsthop.core.limits import Limits
from firsthop.index.federation.jobs import create_federation_jobs
from firsthop.index.services import Services
from firsthop.store import entry_store


class FederationHarness:
    def __init__(self, open_index, sandbox, limits=None, **settings):
        settings = {"network": sandbox.network, "limits": Limits(**limits or {})} | settings
        self.index = open_index(**settings)
        self.services = Services(self.index)
        self.peers = self.services.create_peer_manager(any_size=True)
        self.jobs = {
            job.name: job.run
            for job in create_federation_jobs(self.index, self.services.admission, self.services.crawler)
        }

    async def admit_peer(self, hub):
        peer = await self.peers.add_peer(hub.url, trusted=True, admit=True)
        assert peer.failure is None
        return peer

    async def run_jobs(self):
        """Run each scheduled job once."""
        for run_job in self.jobs.values():
            await run_job()

    async def get_admission_statuses(self):
        return {peer.url: peer.standing for peer in (await self.peers.get_overview()).peers}

    def get_origin(self, hub):
        with self.index.db.read() as connection:
            return entry_store.get_origin(connection, hub.url)

    def list_entry_names(self, hub):
        """Return the names of the stored entries of `hub`, which search indexes."""
        with self.index.db.read() as connection:
            return sorted(entry.document["name"] for entry in entry_store.stream_entries(connection, hub.url))


def create_dns_only_policy(sandbox, **changes):
    """Return the sandbox's policy without routes, so that the address guard checks DNS results."""
    return msgspec.structs.replace(sandbox.network, connect_to=(), **changes)


async def wait_until_async(predicate):
    async with asyncio.timeout(30):
        while not predicate():
            await asyncio.sleep(0.01)
