"""Durability of one node under SIGKILL, a full disk, and a clock that is set back."""

import os
import random
import signal
import time
from contextlib import ExitStack, suppress

import pytest

from firsthop.demo.index_process import IndexProcess
from tests.support.fault_injection import get_child_pids, get_iteration_count, is_running
from tests.support.postgres import PostgresCluster
from tests.support.system import wait_until
from tests.support.workload import NO_RATE_LIMIT_ARGUMENTS, Workload, send_request


def kill_worker(server):
    worker_pid = get_child_pids(server)[0][0]
    os.kill(worker_pid, signal.SIGKILL)
    wait_until(lambda: not is_running(worker_pid))


def kill_and_restart_server(server):
    processes = get_child_pids(server)[0]
    server.kill()
    wait_until(lambda: not any(map(is_running, processes)))
    server.start()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("kill", "workers"), [(kill_worker, 2), (kill_and_restart_server, 1)])
def test_sigkill_during_writes_loses_no_writes(serve, home, kill, workers):
    server, generator = serve("--workers", workers, *NO_RATE_LIMIT_ARGUMENTS), random.Random(6)
    workload = Workload(server.url, home)
    for _ in range(get_iteration_count(3, 100)):
        with workload.run_in_background(server.url):
            time.sleep(generator.uniform(0, 0.05))
            kill(server)
        workload.verify_durability(server.url, recent=True)
    workload.verify_durability(server.url)
    assert workload.failed_responses, "no kill interrupted a write"


def test_full_disk_rejects_new_writes_and_loses_none(small_disk, request, home, tmp_path):
    with ExitStack() as stack:
        data, arguments = small_disk / "data", [*NO_RATE_LIMIT_ARGUMENTS]
        if request.config.getoption("--database") == "postgresql":
            cluster = stack.enter_context(PostgresCluster(parent_directory=small_disk))
            data, arguments = tmp_path / "data", [*arguments, "--database", cluster.create_database()]
        server = stack.enter_context(IndexProcess(data, *arguments))
        workload = Workload(server.url, home)
        with workload.run_in_background(server.url):
            with suppress(OSError), (small_disk / "filler").open("wb", buffering=0) as filler:
                while True:
                    filler.write(bytes(1 << 20))
            wait_until(lambda: len(workload.failed_responses) > 8, 120)
        assert {response.status for response in workload.failed_responses} == {503}
        # On SQLite's full disk, a publish is refused before its sequence number is checked.
        workload.verify_durability(server.url, replay_status=409 if "--database" in arguments else 503)
        (small_disk / "filler").unlink()
        assert workload.run_publisher(server.url, "publish", "revoke").finished
        kill_and_restart_server(server)
        workload.verify_durability(server.url)


CLOCK_OFFSET_SCRIPT = """
import pathlib, time
real, offset = time.time, pathlib.Path(__file__).with_name("offset")
time.time = lambda: real() + float(offset.readlink().name)
"""


def test_setting_the_clock_back_reverts_no_change(new_data, home, tmp_path):
    def set_clock(offset):
        (tmp_path / "next").symlink_to(str(offset))
        (tmp_path / "next").replace(tmp_path / "offset")

    (tmp_path / "sitecustomize.py").write_text(CLOCK_OFFSET_SCRIPT)
    set_clock(0)
    with IndexProcess(
        new_data(), *NO_RATE_LIMIT_ARGUMENTS, launcher=["env", f"PYTHONPATH={tmp_path}"]
    ) as server:
        workload = Workload(server.url, home)
        early_publisher = workload.run_publisher(server.url, "publish")
        with workload.run_in_background(server.url):
            position = send_request(server.url + "/feed").json["position"]
            set_clock(-1800)
            workload.wait_for_writes()
        assert workload.submit_statement(server.url, early_publisher, "revoke", 2)
        feed = send_request(f"{server.url}/feed?since={position}").json
        assert feed["issuedAt"] < time.strftime("%FT%T", time.gmtime(time.time() - 1000))
        assert feed["changes"][-1]["status"] == "revoked"
        assert feed["changes"][-1]["revision"] == feed["position"] > position
        assert workload.failed_responses == []
        workload.verify_durability(server.url)
