"""Listings in the view of servers, from which the MCP Registry API and ARD are rendered."""

import msgspec
import pytest

from firsthop.descriptors.media_types import MCP_SERVER
from firsthop.index.servers import view
from firsthop.index.servers.derivation import update_servers
from firsthop.index.servers.release_queries import ServerListQuery, list_served_releases, list_server_page
from firsthop.index.servers.releases import is_deleted
from firsthop.index.servers.tombstones import TombstonePurger
from firsthop.store.release_store import ReleaseFilter
from tests.support.mcp_registry import create_record

DESCRIPTOR_URL = "https://cards.example/server.json"


def list_served_names(index):
    with index.db.read() as connection:
        rows = list_served_releases(connection, index, ReleaseFilter(include_deleted=True), (), 10)
        assert len(view.list_servers(connection, index, 10)) == len(rows)
    return [row.name for row in rows]


def test_listing_is_named_by_its_subject_and_leaves_when_revoked(harness, owner):
    harness.sandbox.site.put(DESCRIPTOR_URL, create_record("com.bank/orders")["server"])
    for subject, is_listed in (("bakery.example", True), ("private@bakery.example", False)):
        harness.publish(owner, subject, DESCRIPTOR_URL, is_listed, MCP_SERVER)
    harness.run_jobs()
    update_servers(harness.index)
    assert list_served_names(harness.index) == ["example.bakery/orders"]

    owner.submit_statement("revoke", "bakery.example")

    assert list_served_names(harness.index) == []


@pytest.mark.parametrize("is_revoked_first", [True, False])
def test_withdrawn_listing_is_reported_as_deleted_until_its_erasure(harness, owner, is_revoked_first):
    subject, purger = "orders@bakery.example", TombstonePurger(harness.index)

    def list_changes(updated_since=""):
        harness.run_jobs()
        update_servers(harness.index)
        harness.run(purger.purge_if_due())
        with harness.index.db.read() as connection:
            return list_server_page(connection, harness.index, ServerListQuery(updated_since=updated_since))

    harness.sandbox.site.put(DESCRIPTOR_URL, create_record("com.bank/orders")["server"])
    harness.publish(owner, subject, DESCRIPTOR_URL, target_type=MCP_SERVER)
    owner.submit_statement("erase", subject)  # A previous erasure must not suppress the tombstone.
    harness.publish(owner, subject, DESCRIPTOR_URL, target_type=MCP_SERVER)
    last_changed_at = list_changes().metadata.last_changed_at
    if is_revoked_first:
        owner.submit_statement("revoke", subject)
        [body] = map(bytes, list_changes(last_changed_at).servers)
        record = msgspec.json.decode(body)
        assert record["server"]["name"] == "example.bakery/orders" and is_deleted(record)
        assert subject.encode() not in body

    owner.submit_statement("erase", subject)

    assert list_changes(last_changed_at).servers == []
    with harness.index.db.read() as connection:
        assert connection.fetch_all("SELECT name FROM mcp_releases") == []
