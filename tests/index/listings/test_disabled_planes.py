"""Existing listings, after a restart with one plane switched off."""

import zlib

from firsthop.index.jobs import create_jobs
from firsthop.store import build_store
from firsthop.store.schema import get_table_columns
from tests.support.listings import CARD_URL

SUBJECT = "orders@bakery.example"


def test_erased_listing_is_deleted_without_the_catalogue_plane(create_harness, harness, owner):
    harness.publish(owner, SUBJECT)
    harness.run_jobs()
    assert len(harness.read_signed_entries()) == 1
    restarted = create_harness(data=harness.index.settings.data, catalogue=False)
    owner.submit_statement("erase", SUBJECT)
    harness.publish(owner, "other@bakery.example")

    [job] = [job for job in create_jobs(restarted.services) if job.name == "listing-cleanup"]
    restarted.run(job.run())

    with restarted.index.db.read() as connection:
        rows = str([connection.fetch_all(f"SELECT * FROM {table}") for table in get_table_columns()])
        blocks = b"".join(build_store.iterate_blocks(connection))
    assert SUBJECT not in rows and "birthday cake" not in rows
    assert zlib.decompressobj(-zlib.MAX_WBITS).decompress(blocks) == b"[]"
    assert len(harness.list_requests(CARD_URL)) == 1


def test_listings_are_not_served_without_the_resolution_plane(create_harness, harness, owner):
    harness.publish(owner, SUBJECT)
    harness.run_jobs()
    for resolution, expected_subjects in [(False, []), (True, [SUBJECT])]:
        restarted = create_harness(data=harness.index.settings.data, resolution=resolution)
        restarted.run_jobs()
        assert restarted.search_subjects() == expected_subjects
        assert len(restarted.read_signed_entries()) == len(expected_subjects)
