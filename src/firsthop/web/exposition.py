"""The Prometheus exposition of /metrics. The `route` label is a path template, so it contains no subject."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from firsthop.core.errors import Unavailable
from firsthop.index import rollback_detection, transparency_log
from firsthop.index.context import Index
from firsthop.store import lease_store
from firsthop.web.metrics import BUCKET_BOUNDS, FAILED_WRITES_SERIES, RequestMetrics
from firsthop.web.upstream_metrics import collect_upstream_metrics
from firsthop.web.witness_metrics import collect_witness_metrics


@dataclass
class _StaticCollector:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def render_metrics(
    index: Index, request_metrics: RequestMetrics, is_writable: bool, replica_lag_seconds: float | None
) -> bytes:
    """Return this node's metrics in the Prometheus text format. A lag of None means there is no standby."""
    return generate_latest(
        _StaticCollector(
            [
                *_collect_request_metrics(request_metrics),
                *_collect_replica_metrics(replica_lag_seconds),
                *collect_witness_metrics(index),
                *_collect_database_metrics(index, is_writable),
            ]
        )
    )


def _collect_request_metrics(metrics: RequestMetrics) -> Iterator[Metric]:
    labels = ["route", "status"]
    counter = CounterMetricFamily("firsthop_requests", "Requests handled by this node.", labels=labels)
    histogram = HistogramMetricFamily("firsthop_request_seconds", "Request duration.", labels=labels)
    totals = metrics.read_totals()
    yield CounterMetricFamily(
        "firsthop_failed_writes",
        "Statements that this node rejected because the database failed.",
        sum(totals.pop(FAILED_WRITES_SERIES, ())),
    )
    for (route, status), (*counts, seconds) in sorted(totals.items()):
        counter.add_metric([route, str(status)], sum(counts))
        buckets = list(zip([*map(str, BUCKET_BOUNDS), "+Inf"], accumulate(counts), strict=True))
        histogram.add_metric([route, str(status)], buckets, seconds)
    yield from (counter, histogram)


def _collect_replica_metrics(lag_seconds: float | None) -> Iterator[Metric]:
    if lag_seconds is not None:
        yield GaugeMetricFamily(
            "firsthop_replica_lag_seconds", "Replay lag of this node's standby; +Inf if unknown.", lag_seconds
        )


def _collect_database_metrics(index: Index, is_writable: bool) -> Iterator[Metric]:
    try:
        with index.db.read() as connection:
            is_unready = index.read_identity(connection).recovery_pending
            has_alert = rollback_detection.has_alert(connection)
            upstream_metrics = list(collect_upstream_metrics(connection))
            tree_size, finish_times = (
                transparency_log.get_tree_size(connection),
                lease_store.get_finish_times(connection),
            )
    except Unavailable:
        is_unready = True
    else:
        yield GaugeMetricFamily("firsthop_log_entries", "Entries in the transparency log.", tree_size)
        yield GaugeMetricFamily(
            "firsthop_discarded_checkpoint_seen",
            "1 if a client has presented a checkpoint that an accepted loss discarded.",
            int(has_alert),
        )
        job_gauge = GaugeMetricFamily(
            "firsthop_job_finished_timestamp_seconds", "Last completion time on any node.", labels=["task"]
        )
        for name, finished_at in finish_times.items():
            job_gauge.add_metric([name], finished_at)
        yield job_gauge
        yield from upstream_metrics
    yield GaugeMetricFamily(
        "firsthop_writable", "1 if the index accepts all writes.", int(is_writable and not is_unready)
    )
    yield GaugeMetricFamily(
        "firsthop_ready", "1 if the database is available and no recovery is pending.", int(not is_unready)
    )
