"""Runs each fuzz target for a bounded number of iterations."""

import subprocess
import sys

import pytest

from tests.fuzz.targets import SEEDS
from tests.support.fault_injection import get_iteration_count
from tests.support.system import ROOT


@pytest.mark.parametrize("target", SEEDS)
def test_parser_raises_only_problem(target, tmp_path):
    for seed in SEEDS[target]:
        target(seed)
    reason = "atheris has builds only for Python 3.14 on x86-64 Linux; run `python3.14 run test`"
    pytest.importorskip("atheris", reason=reason)
    run_count = get_iteration_count(5000, 300_000)
    command = [
        sys.executable,
        "-m",
        "tests.fuzz.targets",
        target.__name__,
        tmp_path,
        "-seed=6",
        f"-runs={run_count}",
    ]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout + process.stderr[-2000:]
    assert f"Done {run_count} runs" in process.stderr
