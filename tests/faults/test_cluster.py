"""Several nodes on PostgreSQL, and a database that restarts, fails over or stops responding."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from firsthop.core.errors import Unavailable
from firsthop.core.limits import Limits
from firsthop.store import meta_store
from firsthop.store.engines import open_database
from tests.support.fault_injection import TcpProxy
from tests.support.postgres import PostgresCluster
from tests.support.publishing import publish_domain_proof
from tests.support.system import wait_until
from tests.support.workload import (
    NO_RATE_LIMIT_ARGUMENTS,
    Workload,
    WorkloadPublisher,
    resolve_subject,
    send_request,
    wait_until_ready,
)

READ_PATHS = [
    "/ready",
    "/feed",
    "/revocations/1",
    "/api/v1/resolve?locator=urn:ai:domain:a.example",
    "/log/checkpoint",
    "/log/tile/0/000.p/1",
    "/.well-known/agent-marketplace",
    "/catalogue",
    "/ai-market/v2/search?intent=translate",
]


@pytest.fixture
def start_nodes(serve, tmp_path):
    """A function that starts one node for each URL of a database. The nodes share only the secret file."""

    def start_servers(*databases, arguments=()):
        shared_arguments = ("--secret-file", tmp_path / "index.key", *NO_RATE_LIMIT_ARGUMENTS, *arguments)
        return [
            serve("--database", url, *shared_arguments, data=tmp_path / f"node{n}")
            for n, url in enumerate(databases)
        ]

    return start_servers


def test_revocation_is_immediately_visible_on_other_nodes(start_nodes, cluster, home):
    first, second = start_nodes(*[cluster.create_database()] * 2)
    workload, delays = Workload(first.url, home), []
    with workload.run_in_background(first.url, second.url):
        for _ in range(20):
            publisher = workload.run_publisher(first.url, "publish")
            assert publisher.fetch_state(second.url) == publisher.get_target_url(1)
            position = send_request(second.url + "/feed").json["position"]
            assert workload.submit_statement(first.url, publisher, "revoke", 2)
            acknowledged_at = time.monotonic()
            assert publisher.fetch_state(second.url) == "revoked"
            delays.append(time.monotonic() - acknowledged_at)
            binding = resolve_subject(second.url, publisher.subject).json["targets"][0]["id"]
            changes = send_request(f"{second.url}/feed?since={position}").json["changes"]
            assert [change["status"] for change in changes if change["id"] == binding] == ["revoked"]
    print(f"the other node refused within {max(delays):.4f} s")
    assert workload.failed_responses == []
    size = workload.verify_durability(second.url).size
    assert sorted(receipt.position for receipt in workload.receipts) == list(range(size))


def test_all_nodes_serve_identical_catalogues(start_nodes, cluster, cli, tmp_path):
    database = cluster.create_database()
    servers = start_nodes(database, database)
    for count in (1, 2):
        entry = {"capability_id": f"tool{count}@v1", "name": "Translate", "description": "Translates"}
        (tmp_path / "entry.json").write_text(json.dumps(entry))
        index_arguments = (
            "--data",
            servers[0].data,
            "--database",
            database,
            "--secret-file",
            tmp_path / "index.key",
        )
        cli("catalogue", "add", tmp_path / "entry.json", *index_arguments)
        for path in ("/catalogue", "/.well-known/agent-marketplace"):
            for server in servers:
                wait_until(lambda: send_request(server.url + path).json["capabilities_count"] == count)  # noqa: B023
            first_response, second_response = (send_request(server.url + path) for server in servers)
            assert (first_response.body, first_response.headers["etag"]) == (
                second_response.body,
                second_response.headers["etag"],
            )


def test_concurrent_writes_to_one_subject_are_serialized(start_nodes, cluster, sandbox, home):
    first, second = start_nodes(*[cluster.create_database()] * 2, arguments=sandbox.server_arguments)
    workload = Workload(first.url, home)
    with ThreadPoolExecutor(2) as pool:
        for number in range(10):
            owner, attacker = (WorkloadPublisher(first.url, f"shop{number}.example") for _ in range(2))
            publish_domain_proof(sandbox, owner.subject, first.url, owner.key.public.did)
            claim = pool.submit(
                send_request, second.url + "/statements", attacker.build_submission("publish", 9)
            )
            assert workload.submit_statement(first.url, owner, "publish", 1)
            assert claim.result().status == 403

            # The higher sequence number takes effect, regardless of arrival order.
            older_statement = pool.submit(
                send_request, second.url + "/statements", owner.build_submission("publish", 2)
            )
            assert workload.submit_statement(first.url, owner, "revoke", 3)
            assert older_statement.result().status in (200, 409)
            workload.publishers.append(owner)
    workload.verify_durability(second.url)


def test_database_restart_loses_no_writes(start_nodes, home):
    with PostgresCluster() as cluster:
        cluster.execute_sql("ALTER SYSTEM SET synchronous_commit = off")
        cluster.execute_sql("SELECT pg_reload_conf()")
        (server,) = start_nodes(cluster.create_database())
        workload = Workload(server.url, home)
        for _ in range(2):
            with workload.run_in_background(server.url):
                cluster.stop()
                assert resolve_subject(server.url, workload.publishers[0].subject).status == 503
                cluster.start()
                workload.wait_for_writes()
            workload.verify_durability(server.url)


def test_failover_to_synchronous_standby_loses_no_writes(start_nodes, home):
    with PostgresCluster() as primary, PostgresCluster(standby_of=primary) as standby:
        primary.execute_sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
        primary.execute_sql("SELECT pg_reload_conf()")
        wait_until(lambda: primary.execute_sql("SELECT sync_state FROM pg_stat_replication") == [("sync",)])
        (server,) = start_nodes(
            f"postgresql://firsthop@127.0.0.1:{standby.port},127.0.0.1:{primary.port}/postgres"
        )
        workload = Workload(server.url, home)
        with workload.run_in_background(server.url):
            primary.stop()
            assert standby.execute_sql("SELECT count(*) FROM bindings")[0][0] > 0
            assert resolve_subject(server.url, workload.publishers[0].subject).status == 503, (
                "a standby was read"
            )
            standby.promote()
            workload.wait_for_writes()
        workload.verify_durability(server.url)


def test_partitioned_node_returns_503_and_recovers(start_nodes, cluster, home):
    database = cluster.create_database()
    with TcpProxy(cluster.port) as proxy:
        proxied_url = database.replace(str(cluster.port), str(proxy.port))
        healthy, partitioned = start_nodes(
            database, proxied_url, arguments=("--limit", "write_wait_seconds=9")
        )
        workload = Workload(healthy.url, home)
        publisher = workload.run_publisher(partitioned.url, "publish")
        for path in READ_PATHS:
            wait_until(lambda: send_request(partitioned.url + path).status in (200, 404))  # noqa: B023
        assert publisher.fetch_state(partitioned.url) == publisher.get_target_url(1)
        with workload.run_in_background(partitioned.url):
            proxy.block_traffic()
            blocked_at = time.monotonic()
            with ThreadPoolExecutor(30) as pool:
                lookups = [
                    pool.submit(resolve_subject, partitioned.url, publisher.subject) for _ in range(20)
                ]
                assert {lookup.result().status for lookup in lookups} == {503}
                print(f"in-flight lookups got 503 within {time.monotonic() - blocked_at:.2f} s")
                # The partitioned node may hold the write lock, which must then be released.
                assert workload.submit_statement(healthy.url, publisher, "revoke", 2)
                statuses = pool.map(lambda path: send_request(partitioned.url + path).status, READ_PATHS)
                assert dict(zip(READ_PATHS, statuses, strict=True)) == dict.fromkeys(READ_PATHS, 503)
            assert (
                send_request(
                    partitioned.url + "/statements", WorkloadPublisher(healthy.url).first_statement
                ).status
                == 503
            )
            assert send_request(partitioned.url + "/health").status == 200
            assert b"firsthop_ready 0" in send_request(partitioned.url + "/metrics").body
            proxy.resume_traffic()
            wait_until_ready(partitioned.url)
            workload.wait_for_writes()
        workload.verify_durability(partitioned.url)
        partitioned.stop()


def block_between_statements(proxy, connection):
    proxy.block_traffic()


def block_within_batch(proxy, connection):
    def generate_rows():
        for number in range(2000):
            yield str(number), bytes(100)
        time.sleep(0.2)
        proxy.block_traffic()

    with pytest.raises(psycopg.OperationalError):
        connection.execute_many("INSERT INTO meta (name, value) VALUES (?, ?)", generate_rows())


@pytest.mark.parametrize("block", [block_between_statements, block_within_batch])
def test_partitioned_writer_loses_its_lock(cluster, block):
    url, limits = cluster.create_database(), Limits(write_wait_seconds=3)
    with TcpProxy(cluster.port) as proxy:
        partitioned, healthy = (
            open_database(location, limits)
            for location in (url.replace(str(cluster.port), str(proxy.port)), url)
        )
        with pytest.raises(Unavailable), partitioned.write() as connection:
            connection.execute("CREATE TABLE meta (name TEXT PRIMARY KEY, value BYTEA)")
            block(proxy, connection)
            with healthy.write() as other:
                other.execute("CREATE TABLE meta (name TEXT PRIMARY KEY, value BYTEA)")
                meta_store.set_value(other, "writer", b"healthy")
    with healthy.read() as connection:
        assert meta_store.get_value(connection, "writer") == b"healthy"
    healthy.close()


def test_slow_writer_retains_its_lock(cluster):
    database = open_database(cluster.create_database(), Limits(write_wait_seconds=1.5))

    def run_empty_write():
        with database.write():
            pass

    with ThreadPoolExecutor() as pool, database.write() as connection:
        waiter = pool.submit(run_empty_write)
        while not waiter.done():
            connection.execute("SELECT pg_sleep(0.7)")
    assert isinstance(waiter.exception(), Unavailable)
    database.close()


def test_slow_statement_does_not_time_out(cluster):
    database = open_database(cluster.get_url(), Limits())
    with database.read() as connection:
        assert connection.fetch_scalar("SELECT 1 FROM pg_sleep(3)") == 1
    database.close()


def test_connection_count_is_bounded(cluster):
    database = open_database(cluster.create_database(), Limits(database_connections=3))

    def get_backend_pid(_):
        with database.read() as connection:
            return connection.fetch_scalar("SELECT pg_backend_pid() FROM pg_sleep(0.02)")

    with ThreadPoolExecutor(20) as pool:
        assert len(set(pool.map(get_backend_pid, range(40)))) <= 3
    database.close()
