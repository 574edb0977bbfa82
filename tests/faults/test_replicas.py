"""Nodes that read from PostgreSQL standbys, and clients that fail over between nodes."""

import json
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from firsthop import Resolver
from firsthop.core.checkpoint_header import CHECKPOINT_HEADER, encode_checkpoints
from firsthop.core.errors import Revoked, Unavailable
from tests.support.fault_injection import TcpProxy
from tests.support.postgres import PostgresCluster
from tests.support.system import wait_until
from tests.support.workload import (
    NO_RATE_LIMIT_ARGUMENTS,
    Workload,
    WorkloadPublisher,
    resolve_subject,
    send_request,
)

REVOCATION_CHECK = {
    "targets": [{"subject": "a.example", "subjectType": "domain", "targetUrl": "https://a.example/card"}],
    "nonce": "0123456789abcdef",
}
REPLICA_REQUESTS = [
    ("/resolve", {"identity": "a.example"}, 404),
    ("/api/v1/resolve?locator=urn:ai:domain:a.example", None, 404),
    ("/revocation-check", REVOCATION_CHECK, 200),
    ("/feed", None, 200),
    ("/revocations/1", None, 404),
    ("/catalogue", None, 200),
    ("/v0.1/servers", None, 200),
    ("/ready?writes=false", None, 200),
]


def start_node(serve, directory, name, database, *arguments):
    shared_arguments = ("--secret-file", directory / "index.key", *NO_RATE_LIMIT_ARGUMENTS)
    return serve("--database", database, *shared_arguments, *arguments, data=directory / name)


def fetch_metric(server, name):
    return float(re.search(rf"^{name} (.+)$", send_request(server.url + "/metrics").body.decode(), re.M)[1])


@pytest.fixture(scope="module")
def shared_nodes(serve_module, tmp_path_factory):
    directory = tmp_path_factory.mktemp("replicas")
    with (
        PostgresCluster() as primary,
        PostgresCluster(standby_of=primary) as standby,
        TcpProxy(standby.port) as proxy,
    ):
        standby_url = standby.get_url().replace(str(standby.port), str(proxy.port))
        primary_node = start_node(serve_module, directory, "primary", primary.get_url())
        replica = start_node(
            serve_module, directory, "replica", primary.get_url(), "--replica-database", standby_url
        )
        yield SimpleNamespace(
            primary=primary, standby=standby, proxy=proxy, primary_node=primary_node, replica=replica
        )
        replica.kill()
        primary_node.kill()


@pytest.fixture
def nodes(shared_nodes):
    """A primary with a plain node, and its asynchronous standby with a replica node that is current."""
    wait_until(lambda: send_request(shared_nodes.replica.url + "/ready").status == 200)
    return shared_nodes


@pytest.fixture
def workload(nodes, home):
    return Workload(nodes.primary_node.url, home)


def set_synchronous_standby(primary, name):
    primary.execute_sql(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
    primary.execute_sql("SELECT pg_reload_conf()")


def fetch_statuses(server):
    return [send_request(server.url + path, body).status for path, body, _ in REPLICA_REQUESTS]


def test_replica_of_idle_primary_serves_lookups_from_the_standby(nodes, workload):
    publisher = workload.run_publisher(nodes.replica.url, "publish")
    time.sleep(1.5)
    assert publisher.fetch_state(nodes.replica.url) == publisher.get_target_url(1)
    assert fetch_statuses(nodes.replica) == [status for _, _, status in REPLICA_REQUESTS]
    assert fetch_metric(nodes.replica, "firsthop_replica_lag_seconds") < 1
    assert b"replica_lag" not in send_request(nodes.primary_node.url + "/metrics").body
    assert nodes.standby.execute_sql(
        "SELECT 1 FROM pg_stat_activity WHERE application_name = 'firsthop replica' AND query LIKE '%entry%'"
    )


def test_replica_of_busy_primary_reflects_every_acknowledged_write(nodes, workload):
    with workload.run_in_background(nodes.primary_node.url):
        for _ in range(20):
            publisher = workload.run_publisher(nodes.primary_node.url, "publish")
            assert publisher.fetch_state(nodes.replica.url) == publisher.get_target_url(1)
            assert workload.submit_statement(nodes.primary_node.url, publisher, "revoke", 2)
            assert publisher.fetch_state(nodes.replica.url) == "revoked"
    workload.verify_durability(nodes.replica.url)


def test_feed_position_excludes_a_commit_that_only_the_standby_shows(nodes, workload):
    publisher = workload.run_publisher(nodes.primary_node.url, "publish")
    position = send_request(nodes.primary_node.url + "/feed").json["position"]
    with ThreadPoolExecutor() as pool:
        # The primary hides a commit until a synchronous standby confirms it, but has already sent it.
        set_synchronous_standby(nodes.primary, "absent")
        try:
            wait_until(lambda: nodes.primary.execute_sql("SHOW synchronous_standby_names") == [("absent",)])
            revocation = pool.submit(
                workload.submit_statement, nodes.primary_node.url, publisher, "revoke", 2
            )
            wait_until(lambda: publisher.fetch_state(nodes.replica.url) == "revoked")
            assert publisher.fetch_state(nodes.primary_node.url) == publisher.get_target_url(1)
            assert send_request(nodes.replica.url + "/feed").json["position"] == position
        finally:
            set_synchronous_standby(nodes.primary, "")
        assert revocation.result()
    assert send_request(nodes.replica.url + "/feed").json["position"] > position


def test_paused_replay_gives_503_and_does_not_hold_the_index(nodes, workload, home):
    publisher = workload.run_publisher(nodes.primary_node.url, "publish")
    assert publisher.fetch_state(nodes.replica.url) == publisher.get_target_url(1)
    with nodes.standby.pause_replay():
        assert workload.submit_statement(nodes.primary_node.url, publisher, "revoke", 2)
        assert resolve_subject(nodes.replica.url, publisher.subject).status == 503
        assert "behind the primary" in nodes.replica.log.read_text()
        assert set(fetch_statuses(nodes.replica)) == {503}
        assert 1 <= fetch_metric(nodes.replica, "firsthop_replica_lag_seconds") < math.inf

        note = send_request(nodes.primary_node.url + "/log/checkpoint").body.decode()
        headers = {CHECKPOINT_HEADER: encode_checkpoints([note])}
        assert send_request(nodes.replica.url + "/log/checkpoint", headers=headers).status == 200
        assert send_request(nodes.primary_node.url + "/ready?writes=false").status == 200

        with (
            Resolver(nodes.replica.url, index_replicas=[nodes.primary_node.url]) as resolver,
            pytest.raises(Revoked),
        ):
            resolver.resolve(publisher.subject, fetch=False)
    wait_until(lambda: publisher.fetch_state(nodes.replica.url) == "revoked")


def test_lost_connection_to_the_standby_gives_503(nodes):
    nodes.proxy.block_traffic()
    try:
        assert resolve_subject(nodes.replica.url, "a.example").status == 503
        assert "the standby failed" in nodes.replica.log.read_text()
        assert fetch_metric(nodes.replica, "firsthop_replica_lag_seconds") == math.inf
    finally:
        nodes.proxy.resume_traffic()
    wait_until(lambda: resolve_subject(nodes.replica.url, "a.example").status == 404)


def test_replica_serves_the_same_catalogue(nodes, cli, tmp_path):
    entry = {"capability_id": "tool@v1", "name": "Translate", "description": "Translates"}
    (tmp_path / "entry.json").write_text(json.dumps(entry))
    data = nodes.primary_node.data
    cli(
        "catalogue",
        "add",
        tmp_path / "entry.json",
        "--data",
        data,
        "--secret-file",
        data.parent / "index.key",
    )
    response = send_request(nodes.replica.url + "/catalogue")
    assert response.json["capabilities_count"] == 1
    assert response.body == send_request(nodes.primary_node.url + "/catalogue").body


def test_promoted_standby_is_not_read_while_another_primary_runs(serve, nodes):
    with PostgresCluster(standby_of=nodes.primary) as standby:
        directory = nodes.replica.data.parent
        node = start_node(
            serve, directory, "detached", nodes.primary.get_url(), "--replica-database", standby.get_url()
        )
        wait_until(lambda: resolve_subject(node.url, "a.example").status == 404)
        standby.promote()
        assert resolve_subject(node.url, "a.example").status == 503
        assert "neither a standby" in node.log.read_text()
        node.kill()


def test_client_survives_the_loss_of_the_primary_node(serve, tmp_path, home):
    with PostgresCluster() as primary, PostgresCluster(standby_of=primary) as standby:
        set_synchronous_standby(primary, "*")
        wait_until(lambda: primary.execute_sql("SELECT sync_state FROM pg_stat_replication") == [("sync",)])
        database = f"postgresql://firsthop@127.0.0.1:{primary.port},127.0.0.1:{standby.port}/postgres"
        primary_node = start_node(serve, tmp_path, "primary", database)
        replica = start_node(serve, tmp_path, "replica", database, "--replica-database", standby.get_url())
        workload = Workload(primary_node.url, home)
        live, revoked = (workload.run_publisher(primary_node.url, "publish") for _ in range(2))

        with Resolver(primary_node.url, index_replicas=[replica.url]) as resolver:

            def try_resolve():
                try:
                    return resolver.resolve(live.subject, fetch=False)
                except Unavailable:
                    return None

            assert try_resolve() and resolver.resolve(revoked.subject, fetch=False)
            with workload.run_in_background(replica.url):
                assert workload.submit_statement(primary_node.url, revoked, "revoke", 2)
                primary_node.kill()
                primary.stop()
                wait_until(lambda: not try_resolve())
                assert resolve_subject(replica.url, live.subject).status == 503
                submission = WorkloadPublisher(primary_node.url).first_statement
                assert send_request(replica.url + "/statements", submission).status == 503
                promoted_at = time.monotonic()
                standby.promote()
                assert wait_until(try_resolve).target.target_url == live.get_target_url(1)
                print(f"lookups returned {time.monotonic() - promoted_at:.2f} s after the promotion began")
                with pytest.raises(Revoked):
                    resolver.resolve(revoked.subject, fetch=False)
                workload.wait_for_writes()
        workload.verify_durability(replica.url)
        assert fetch_metric(replica, "firsthop_failed_writes_total") >= 1
        replica.kill()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--replica-database", "postgresql://127.0.0.1:1/a"], "needs --database"),
        (["--database", "postgresql://127.0.0.1:1/a", "--replica-database", "standby"], "is not a URL"),
        (
            [
                "--database",
                "postgresql://127.0.0.1:1/a",
                "--replica-database",
                "postgresql://127.0.0.1:1,127.0.0.1:2/a",
            ],
            "one host",
        ),
    ],
)
def test_invalid_replica_settings_are_rejected(cli, tmp_path, arguments, expected_message):
    result = cli("serve", "--data", tmp_path / "data", "--port", 0, *arguments, expect=None)
    assert result.status != 0
    assert expected_message in result.err
