"""Tasks that several waiters share."""

import asyncio

import pytest

from firsthop import Unavailable
from firsthop.client.resolver.cache import wait_for_shared_task


@pytest.mark.anyio
async def test_failure_after_a_waiter_is_cancelled_logs_no_traceback(caplog):
    release_event = asyncio.Event()

    async def fail_lookup():
        await release_event.wait()
        raise Unavailable("the index is down")

    task = asyncio.create_task(fail_lookup())
    cancelled_waiter = asyncio.create_task(wait_for_shared_task(task))
    await asyncio.sleep(0)
    cancelled_waiter.cancel()
    await asyncio.wait([cancelled_waiter])
    release_event.set()
    with pytest.raises(Unavailable):
        await wait_for_shared_task(task)
    assert not caplog.records
