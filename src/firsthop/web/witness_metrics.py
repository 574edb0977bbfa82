"""Prometheus metrics of the configured witnesses."""

from collections.abc import Iterator
from math import inf

from prometheus_client.core import GaugeMetricFamily, Metric

from firsthop.core.errors import Unavailable
from firsthop.index.context import Index
from firsthop.index.witnessing import get_witness_states


def collect_witness_metrics(index: Index) -> Iterator[Metric]:
    """Yield each witness's cosignature age and fork flag. Yields nothing if the database is unavailable."""
    if not index.settings.witnesses:
        return
    try:
        with index.db.read() as connection:
            states = get_witness_states(connection, index.settings.witnesses)
    except Unavailable:
        return
    age = GaugeMetricFamily(
        "firsthop_witness_age_seconds", "Time since the witness last cosigned.", labels=["witness"]
    )
    fork = GaugeMetricFamily("firsthop_witness_fork", "1 if the witness reports a fork.", labels=["witness"])
    for url, state in states.items():
        age.add_metric([url], inf if state.cosigned_at is None else index.clock() - state.cosigned_at)
        fork.add_metric([url], state.reports_fork)
    yield from (age, fork)
