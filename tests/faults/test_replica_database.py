"""The check that a standby is current, with no server whose jobs would write to the primary."""

import asyncio
import math

import psycopg
import pytest

from firsthop.core.errors import Unavailable
from firsthop.index.context import Index
from firsthop.index.settings import Settings
from firsthop.store import postgres_replica
from firsthop.store.engines import open_database
from firsthop.store.postgres_replica import ReplicaDatabase
from tests.support.postgres import PostgresCluster
from tests.support.system import wait_until


@pytest.fixture(scope="module")
def servers():
    with PostgresCluster() as primary, PostgresCluster(standby_of=primary) as standby:
        yield primary, standby


def wait_for_standby(primary, standby, url):
    """Wait until `standby` is current, and return the URL of its copy of the database at `url`."""
    [(position,)] = primary.execute_sql("SELECT pg_current_wal_flush_lsn()")
    wait_until(lambda: standby.execute_sql(f"SELECT pg_last_wal_replay_lsn() >= '{position}'") == [(True,)])
    return standby.get_url(url.rpartition("/")[2])


@pytest.fixture
async def replica(servers, tmp_path):
    """The standby's copy of a new index."""
    primary, standby = servers
    url = primary.create_database()
    index = Index(Settings(data=tmp_path, database=url))
    database = ReplicaDatabase(wait_for_standby(primary, standby, url), index.db)
    yield database
    await database.aclose()
    await index.db.aclose()


async def test_read_waits_for_a_lagging_standby(servers, replica, monkeypatch):
    monkeypatch.setattr(postgres_replica, "MAX_LAG_SECONDS", 60)
    primary, standby = servers
    with standby.pause_replay():
        primary.execute_sql("CREATE ROLE late")
        query = "SELECT count(*) FROM pg_roles WHERE rolname = 'late'"
        read = asyncio.create_task(
            replica.run_read_transaction(lambda connection: connection.fetch_scalar(query))
        )
        await asyncio.sleep(0.2)
        assert not read.done()
    assert await read == 1


async def test_partly_flushed_wal_record_is_not_lag(servers, replica):
    primary, _ = servers
    with psycopg.connect(primary.get_url()) as connection:

        def is_flushed_to_page_boundary():
            return connection.execute("SELECT mod(pg_current_wal_flush_lsn() - '0/0', 8192) = 0").fetchone()[
                0
            ]

        # A record larger than wal_buffers is written in whole pages, and its end stays in memory.
        connection.execute("SELECT pg_logical_emit_message(true, 'test', repeat('x', 20000000))")
        wait_until(is_flushed_to_page_boundary, 5)
        await replica.wait_until_current()
        assert not is_flushed_to_page_boundary()


async def test_check_needs_no_privileges_and_no_writable_database(servers, tmp_path):
    primary, standby = servers
    primary.execute_sql("CREATE ROLE reader LOGIN IN ROLE pg_read_all_data")
    primary.execute_sql("ALTER ROLE reader SET default_transaction_read_only = on")
    url = primary.create_database()
    index = Index(Settings(data=tmp_path, database=url))
    index.db.close()
    primary_database = open_database(url.replace("firsthop@", "reader@"), index.limits)
    standby_url = wait_for_standby(primary, standby, url).replace("firsthop@", "reader@")
    database = ReplicaDatabase(standby_url, primary_database)
    assert await database.measure_lag() < math.inf
    await database.aclose()
    await primary_database.aclose()


async def test_standby_of_another_index_is_rejected(servers, tmp_path):
    primary, standby = servers
    urls = [primary.create_database() for _ in range(2)]
    index, other_index = (Index(Settings(data=tmp_path / str(n), database=url)) for n, url in enumerate(urls))
    other_index.db.close()
    database = ReplicaDatabase(wait_for_standby(primary, standby, urls[1]), index.db)
    with pytest.raises(Unavailable, match="follows another server"):
        await database.wait_until_current()
    await database.aclose()
    await index.db.aclose()
