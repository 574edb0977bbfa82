import pytest

from firsthop.net.http import Fetcher


@pytest.fixture
async def fetcher(sandbox):
    opened = Fetcher(sandbox.network)
    yield opened
    await opened.aclose()
