import subprocess
import sys

import pytest

from tests.support.system import ROOT


@pytest.mark.parametrize(
    ("example", "expected_endpoint", "expected_reply"),
    [
        ("call_a2a_agent", "https://agents.host.example/a2a", "Baking two rye loaves."),
        ("call_mcp_server", "https://tools.host.example/mcp", "2 loaves cost 8 euros."),
    ],
)
def test_example_calls_found_agent_after_index_stops(example, expected_endpoint, expected_reply):
    result = subprocess.run(
        [sys.executable, ROOT / "examples" / f"{example}.py"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    resolution_line, *remaining_lines = result.stdout.splitlines()
    assert (resolution_line.split()[-1], remaining_lines) == (
        expected_endpoint,
        ["The index is stopped.", expected_reply],
    )
