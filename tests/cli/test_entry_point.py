"""The `firsthop` entry point: lazy imports, shell completion and the demo."""

import json
import os
import re
import signal
import subprocess
import sys
from itertools import takewhile

import httpx
import pytest

SERVER_MODULES = (
    "firsthop.index",
    "firsthop.store",
    "firsthop.web",
    "granian",
    "psycopg",
    "tantivy",
    "numpy",
    "jinja2",
)
CLIENT_COMMANDS = [
    "resolve",
    "search",
    "inspect",
    "verify",
    "audit",
    "check",
    "pins",
    "publish",
    "status",
    "key",
]


def run_firsthop(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "firsthop", *arguments], capture_output=True, text=True, **options
    )


def test_client_commands_import_no_server_module():
    code = (
        "import sys; from firsthop import *; from firsthop.cli.main import firsthop\n"
        f"for name in {CLIENT_COMMANDS}: firsthop.get_command(None, name)\n"
        "print(*sys.modules)"
    )
    loaded_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "firsthop.client.publisher" in loaded_modules
    assert [module for module in loaded_modules if module.startswith(SERVER_MODULES)] == []


@pytest.mark.parametrize(
    ("partial_command", "expected_completion"),
    [("res", "resolve"), ("peers adm", "admit"), ("publish --target-t", "--target-type")],
)
def test_shell_completion(partial_command, expected_completion):
    completion_variables = {
        "COMP_WORDS": f"firsthop {partial_command}",
        "COMP_CWORD": str(len(partial_command.split())),
    }
    assert (
        f"plain,{expected_completion}"
        in run_firsthop(
            env=os.environ | completion_variables | {"_FIRSTHOP_COMPLETE": "bash_complete"}
        ).stdout.split()
    )


def test_demo_runs_every_step_and_ignores_user_configuration(home):
    user_variables = {
        "FIRSTHOP_DATABASE": "postgresql://127.0.0.1:1/user_database",
        "FIRSTHOP_INDEX": "http://127.0.0.1:1",
    }
    result = run_firsthop("demo", "--json", env=os.environ | user_variables)
    assert result.returncode == 0, result.stderr + result.stdout
    output = "\n".join(step["output"] for step in json.loads(result.stdout)["steps"])
    for expected in (
        "proof.json",
        "Approved orders@moon-bakery.example",
        "match       Moon Bakery",
        "No verified agent matches.",
        "direct:",
        "(email)",
        "Verified:",
        "unverifiable:",
        "weather_forecast",
        "revoked:",
    ):
        assert expected in output
    assert not home.exists()


def test_demo_keep_accepts_commands_and_stops_on_sigterm():
    with subprocess.Popen(
        [sys.executable, "-m", "firsthop", "demo", "--keep"], stdout=subprocess.PIPE, text=True
    ) as demo:
        try:
            lines = list(takewhile(lambda line: not line.startswith("Ctrl-C"), demo.stdout))
            suggested_commands = "".join(lines).rpartition("In another terminal:")[2]
            subprocess.run(["bash", "-e", "-c", suggested_commands], check=True, capture_output=True)
        finally:
            demo.send_signal(signal.SIGTERM)
    assert demo.returncode == 0
    with pytest.raises(httpx.ConnectError, match="refused"):
        httpx.get(re.search(r"pages are at (\S+),", "".join(lines))[1])


def test_misspelled_command_gets_suggestion(cli):
    assert "'resolve'" in cli("reslove", "a.example", expect=2).err
