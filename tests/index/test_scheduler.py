"""Job scheduling in a cluster, simulated by two schedulers on one database."""

import asyncio

import pytest

from firsthop.core.errors import Unavailable
from firsthop.core.limits import Limits
from firsthop.index.scheduler import Job, Scheduler


@pytest.fixture
def schedulers(open_index):
    first = open_index(limits=Limits(job_lease=0.3))
    return Scheduler(first), Scheduler(open_index(first.settings.data, limits=first.limits))


class CountingJob:
    def __init__(self):
        self.run_count, self.started, self.finish_event = 0, asyncio.Event(), asyncio.Event()
        self.job = Job("counted", 60, self.run)

    async def run(self):
        self.run_count += 1
        self.started.set()
        await self.finish_event.wait()


async def test_job_runs_once_per_interval(schedulers, clock):
    counter = CountingJob()
    counter.finish_event.set()
    for elapsed_seconds, run_count in [(0, 1), (59, 1), (2, 2), (-3600, 3)]:
        clock.advance(elapsed_seconds)
        await asyncio.gather(*(scheduler.run_if_due(counter.job) for scheduler in schedulers * 3))
        assert counter.run_count == run_count


async def test_expired_lease_is_acquired_by_another_node(schedulers, clock):
    counter = CountingJob()
    failed_task = asyncio.create_task(schedulers[0].run_if_due(counter.job))
    await counter.started.wait()
    failed_task.cancel()
    await asyncio.wait([failed_task])
    counter.finish_event.set()
    await schedulers[1].run_if_due(counter.job)
    assert counter.run_count == 1
    clock.advance(1)
    await schedulers[1].run_if_due(counter.job)
    assert counter.run_count == 2


async def test_job_is_cancelled_when_lease_is_lost(schedulers, clock):
    stalled_job, second_job = CountingJob(), CountingJob()
    second_job.finish_event.set()
    task = asyncio.create_task(schedulers[0].run_if_due(stalled_job.job))
    await stalled_job.started.wait()
    while not second_job.run_count:
        clock.advance(1)
        await schedulers[1].run_if_due(second_job.job)
    await asyncio.wait_for(task, 30)
    assert not stalled_job.finish_event.is_set()


async def test_failing_job_is_isolated_and_logs_no_subject(schedulers, caplog):
    async def raise_unavailable():
        raise Unavailable("private.example did not answer", reason="timeout")

    counter = CountingJob()
    task = asyncio.create_task(
        schedulers[0].run_forever([Job("failing", 0.01, raise_unavailable, per_node=True), counter.job])
    )
    await counter.started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert "failing" in caplog.text
    assert "private.example" not in caplog.text
