"""Prometheus metrics of the peers, sources and mirrors that fill the catalogue."""

from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit

from prometheus_client.core import GaugeMetricFamily, Metric

from firsthop.store import mirror_store, peer_store, source_store
from firsthop.store.database import Connection


def collect_upstream_metrics(connection: Connection) -> Iterator[Metric]:
    """Yield the gauges of admitted peers, sources and mirrors. Anyone may be able to add a pending peer."""
    peers = [peer for peer in peer_store.list_peers(connection) if peer.admission_status == "admitted"]
    yield _build_gauge("peer", {peer.url: peer.retry_after is not None for peer in peers})
    sources = source_store.list_sources(connection)
    yield _build_gauge("source", {source.url: source.error is not None for source in sources})
    mirrors = mirror_store.list_mirrors(connection)
    yield _build_gauge("mirror", {mirror.url: mirror.error is not None for mirror in mirrors})


def _build_gauge(kind: str, is_failing_by_url: Mapping[str, bool]) -> Metric:
    # /metrics needs no token, and the path or query of a URL may contain a secret.
    failure_counts: dict[str, int] = {}
    for url, is_failing in is_failing_by_url.items():
        host = urlsplit(url).netloc.rpartition("@")[2]
        failure_counts[host] = failure_counts.get(host, 0) + is_failing
    gauge = GaugeMetricFamily(
        f"firsthop_failing_{kind}s", f"The {kind}s on this host whose last read failed.", labels=["host"]
    )
    for host, failure_count in failure_counts.items():
        gauge.add_metric([host], failure_count)
    return gauge
