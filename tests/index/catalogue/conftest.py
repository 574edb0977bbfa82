"""Fixtures for the catalogue's tests."""

import pytest

from firsthop.net.http import Fetcher


@pytest.fixture
async def fetcher(sandbox):
    sandbox_fetcher = Fetcher(sandbox.network)
    yield sandbox_fetcher
    await sandbox_fetcher.aclose()
