"""Tests of the supervisor in a worker crash loop, and on a signal during start-up."""

import os
import signal
import subprocess
import sys

from firsthop.demo.index_process import reserve_port
from tests.support.fault_injection import get_child_pids, is_running, wait_for_jobs_process
from tests.support.system import wait_until
from tests.support.workload import wait_until_ready

# Workers import the main module too. The sleep lets the supervisor's SIGTERM arrive before the loop runs.
INTERRUPTING_LAUNCHER = """
import os, signal, time
from firsthop.cli.main import main
from firsthop.web.app import Worker

def interrupt_during_init(worker, init=Worker.__rsgi_init__):
    init(worker)
    os.killpg(0, signal.SIGINT)
    time.sleep(0.5)

Worker.__rsgi_init__ = interrupt_during_init
if __name__ == "__main__":
    main()
"""


def kill_worker(server):
    [worker_pid] = wait_until(lambda: get_child_pids(server)[0])
    os.kill(worker_pid, signal.SIGKILL)
    wait_until(lambda: worker_pid not in get_child_pids(server)[0])


def test_server_recovers_from_crash_loop_and_still_stops_on_sigterm(serve):
    server = serve("--workers", 1)
    jobs_pid = wait_for_jobs_process(server)
    for _ in range(2):
        kill_worker(server)
    wait_until_ready(server.url)
    log = server.log.read_text()
    assert "crash loop" in log
    assert log.count("firsthop is at") == 1
    worker_pids, jobs_pids = get_child_pids(server)
    assert jobs_pids == [jobs_pid]

    server.process.terminate()
    assert server.process.wait(30) == 0
    assert not any(map(is_running, [*worker_pids, jobs_pid]))


def test_worker_stops_on_sigint_before_its_event_loop_runs(tmp_path):
    launcher = tmp_path / "launcher.py"
    launcher.write_text(INTERRUPTING_LAUNCHER)
    command = [sys.executable, launcher, "serve", "--data", tmp_path / "data", "--port", str(reserve_port())]
    result = subprocess.run(command, capture_output=True, text=True, start_new_session=True, timeout=90)
    assert result.returncode == 0, result.stderr
    assert "Killing worker" not in result.stdout + result.stderr
