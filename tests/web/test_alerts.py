"""The example alert rules, and the metrics that they use."""

import json
import re
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from firsthop.index.context import Index
from firsthop.index.settings import Settings
from firsthop.store import entry_store, mirror_store, peer_store, source_store
from tests.support.system import ROOT, require_program
from tests.support.witnesses import Cosigner
from tests.support.workload import send_request

RULES_PATH = ROOT / "deploy" / "alerts.yaml"
# Alert name: the series, and its values when healthy and when failing.
SERIES_BY_ALERT = {
    "FirsthopNodeDown": ("up", "1", "0"),
    "FirsthopNotReady": ("firsthop_ready", "1", "0"),
    "FirsthopNotWritable": ("firsthop_writable", "1", "0"),
    "FirsthopWritesFailed": ("firsthop_failed_writes_total", "7", "8"),
    "FirsthopReplicaLagging": ("firsthop_replica_lag_seconds", "0.9", "Inf"),
    "FirsthopDiscardedCheckpointSeen": ("firsthop_discarded_checkpoint_seen", "0", "1"),
    "FirsthopWitnessFork": ("firsthop_witness_fork", "0", "1"),
    "FirsthopWitnessStale": ("firsthop_witness_age_seconds", "3000", "Inf"),
    "FirsthopPeerFailing": ("firsthop_failing_peers", "0", "1"),
    "FirsthopSourceFailing": ("firsthop_failing_sources", "0", "2"),
    "FirsthopMirrorFailing": ("firsthop_failing_mirrors", "0", "1"),
}


def build_rule_test(failing_alert):
    """Return a promtool test in which only `failing_alert` fires, after a healthy hour."""
    input_series = []
    for alert, (metric, healthy_value, failing_value) in SERIES_BY_ALERT.items():
        values = [healthy_value] * 61 + [failing_value if alert == failing_alert else healthy_value] * 40
        if alert == failing_alert and metric.endswith("_total"):
            values[61:] = map(str, range(int(failing_value), int(failing_value) + 40))
        input_series.append(
            {"series": f'{metric}{{job="firsthop", instance="a"}}', "values": " ".join(values)}
        )
    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    expected_sample = {"labels": f'{{alertname="{failing_alert}"}}', "value": 1}
    return {
        "interval": "1m",
        "input_series": input_series,
        "promql_expr_test": [
            {"expr": query, "eval_time": "60m", "exp_samples": []},
            {"expr": query, "eval_time": "100m", "exp_samples": [expected_sample]},
        ],
    }


def test_each_alert_fires_for_its_fault_only(tmp_path):
    assert set(re.findall(r"alert: (\w+)", RULES_PATH.read_text())) == set(SERIES_BY_ALERT)
    test_file = tmp_path / "tests.yaml"
    tests = [build_rule_test(alert) for alert in SERIES_BY_ALERT]
    test_file.write_text(json.dumps({"rule_files": [str(RULES_PATH)], "tests": tests}))
    result = subprocess.run(
        [require_program("promtool"), "test", "rules", test_file], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def fetch_samples(server):
    families = text_string_to_metric_families(send_request(server.url + "/metrics").body.decode())
    return [sample for family in families for sample in family.samples]


@pytest.fixture(scope="module")
def samples(serve_module, cluster, tmp_path_factory):
    """The metrics of a server with every feature that the rules cover. Its upstream URLs are never due."""
    data, database = tmp_path_factory.mktemp("alerts") / "data", cluster.create_database()
    index = Index(Settings(data=data, database=database))
    now, failing_url, healthy_url = index.clock(), "http://127.0.0.1:1", "http://127.0.0.1:2"
    with index.db.write(entry_store.LOCK) as connection:
        for url, status, retry_after in [
            (failing_url, "admitted", 3600),
            (healthy_url, "admitted", None),
            ("http://127.0.0.1:3", "pending", 3600),
        ]:
            row = peer_store.PeerRow(url, status, "operator", now, attempted_at=now, retry_after=retry_after)
            peer_store.save_peer(connection, row)
        for url, error in [
            (failing_url + "/secret?key=secret", "HTTP 500"),
            (failing_url + "/other", "HTTP 500"),
            (healthy_url, None),
        ]:
            source_store.save_source(connection, source_store.SourceRow(url, 1, None, now, now, error))
        for url, error in [(failing_url, "HTTP 500"), (healthy_url, None)]:
            mirror = mirror_store.Mirror(
                url=url, added_at=now, is_trusted=True, refresh_seconds=None, due_at=None, error=error
            )
            mirror_store.save_mirror(connection, mirror)
    index.db.close()
    return fetch_samples(
        serve_module(
            "--database",
            database,
            "--replica-database",
            database,
            "--witness",
            f"{failing_url}={Cosigner('witness.example').verifier_key}",
            data=data,
        )
    )


def test_rules_use_only_metrics_and_labels_that_the_server_exposes(samples):
    for rule in RULES_PATH.read_text().split("- alert:")[1:]:
        expected_labels = set(re.findall(r"\$labels\.(\w+)", rule)) - {"instance"}
        for metric in re.findall(r"firsthop_\w+", rule):
            assert {frozenset(sample.labels) for sample in samples if sample.name == metric} == {
                frozenset(expected_labels)
            }, metric


@pytest.mark.parametrize(("kind", "expected_count"), [("peers", 1), ("sources", 2), ("mirrors", 1)])
def test_failures_are_counted_by_host(samples, kind, expected_count):
    counts = {sample.labels["host"]: sample.value for sample in samples if sample.name.endswith(kind)}
    assert counts == {"127.0.0.1:1": expected_count, "127.0.0.1:2": 0}
    assert "secret" not in repr(samples)
