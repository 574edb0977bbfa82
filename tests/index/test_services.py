"""Lazy construction and shutdown order of the services."""

import asyncio
import subprocess
import sys

from firsthop.index.services import Services
from firsthop.index.transparency_log import get_tree_size

_USE_OPERATOR_SERVICES = """
import asyncio, sys
from pathlib import Path
from firsthop.index.context import Index
from firsthop.index.services import Services
from firsthop.index.settings import Settings

async def main():
    services = Services(Index(Settings(data=Path(sys.argv[1]))))
    await services.operator.list_suspensions(1)
    await services.operator_tokens.create_token("test")
    await services.aclose()

asyncio.run(main())
print(*sys.modules)
"""


def test_operator_services_import_no_search_or_web_module(tmp_path):
    command = [sys.executable, "-c", _USE_OPERATOR_SERVICES, tmp_path / "data"]
    modules = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "firsthop.index.registry.operator" in modules
    assert not modules & {"firsthop.index.search", "firsthop.web", "numpy", "tantivy", "aiohttp"}


async def test_aclose_commits_queued_writes_before_closing_database(open_index):
    index = open_index()
    services = Services(index)
    write_task = asyncio.create_task(
        services.writer.run_operation(lambda transaction: transaction.log_event("erased", None))
    )
    await asyncio.sleep(0)
    await services.aclose()
    with open_index(index.settings.data).db.read() as connection:
        assert get_tree_size(connection) == 1
    await write_task
