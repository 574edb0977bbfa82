"""A server revokes despite junk traffic, stopped commands and a full disk, and reports failing writes."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from firsthop import PrivateKey, Publisher
from firsthop.core.errors import RateLimited, Unavailable
from firsthop.demo.index_process import IndexProcess
from tests.support.publishing import CARD, URL
from tests.support.system import wait_until

# Stops itself inside the first transaction of an import, where it holds the registry lock.
SELF_STOPPING_COMMAND = """
import os, signal, sys
from firsthop.cli.main import run_command
from firsthop.index.registry import bulk_import

apply_attestations = bulk_import.apply_attestations

def stop_once(*arguments):
    bulk_import.apply_attestations = apply_attestations
    results = apply_attestations(*arguments)
    os.killpg(0, signal.SIGSTOP)
    return results

bulk_import.apply_attestations = stop_once
sys.exit(run_command(sys.argv[1:]))
"""


def publish_new_key(url):
    key = PrivateKey.generate()
    with Publisher(url, key) as publisher:
        publisher.publish(publisher.did, URL, CARD)
    return key


def get_lookup_status(url, identity):
    return httpx.post(url + "/resolve", json={"identity": identity}).status_code


def revoke_and_verify(url, key):
    with Publisher(url, key) as publisher:
        publisher.revoke(publisher.did)
    assert get_lookup_status(url, key.public.did) == 410


def wait_for_write_health(url, is_writable):
    wait_until(lambda: httpx.get(url + "/ready", timeout=30).status_code == (200 if is_writable else 503))
    assert f"\nfirsthop_writable {float(is_writable)}\n" in httpx.get(url + "/metrics", timeout=30).text
    assert httpx.get(url + "/ready?writes=false").status_code == 200


def test_junk_from_the_same_address_does_not_limit_revocations(serve):
    url = serve("--limit", "refusals_per_minute=2").url
    keys = [publish_new_key(url) for _ in range(3)]
    for key in keys:
        wait_until(lambda: httpx.post(url + "/statements", json={"statement": "junk"}).status_code == 429)
        revoke_and_verify(url, key)
    with pytest.raises(RateLimited):
        publish_new_key(url)


def test_stopped_import_does_not_block_revocation_and_resumes(serve, tmp_path):
    # The idle timeout, a third of write_wait_seconds, must not be what releases the lock.
    server = serve("--limit", "database_seconds=1")
    key, path = publish_new_key(server.url), tmp_path / "rows.csv"
    path.write_text(f"subject,targetType,targetUrl\nshop.example,{CARD},{URL}\n")
    arguments = ["bindings", "import", path, "--data", server.data, "--limit", "write_wait_seconds=3000"]
    with subprocess.Popen(
        [sys.executable, "-c", SELF_STOPPING_COMMAND, *arguments], start_new_session=True
    ) as command:
        try:
            assert os.WIFSTOPPED(os.waitpid(command.pid, os.WUNTRACED)[1])
            wait_for_write_health(server.url, False)
            revoke_and_verify(server.url, key)
            assert get_lookup_status(server.url, "shop.example") == 404
        finally:
            command.send_signal(signal.SIGCONT)
        assert command.wait() == 0
    assert get_lookup_status(server.url, "shop.example") == 200
    wait_for_write_health(server.url, True)


def fill_disk(directory):
    with suppress(OSError), (directory / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))


def test_full_disk_allows_only_withdrawals_and_restarts(small_disk, tmp_path):
    server = IndexProcess(small_disk / "data")
    server.log = tmp_path / "server.log"
    with server:
        keys = [publish_new_key(server.url) for _ in range(6)]
        for stop_server in server.stop, server.kill, lambda: None:
            fill_disk(small_disk)
            revoke_and_verify(server.url, keys.pop())
            with pytest.raises(Unavailable, match="disk is full"):
                publish_new_key(server.url)
            with Publisher(server.url, PrivateKey.generate()) as stranger, pytest.raises(Unavailable):
                stranger.bar()
            wait_for_write_health(server.url, False)
            stop_server()
            fill_disk(small_disk)
            if server.process is None:
                server.start()
            revoke_and_verify(server.url, keys.pop())
        (small_disk / "filler").unlink()
        wait_for_write_health(server.url, True)
        publish_new_key(server.url)


def test_read_only_primary_serves_lookups_and_recovers(cluster, tmp_path):
    database_url = cluster.create_database()
    name = database_url.rpartition("/")[2]
    with IndexProcess(tmp_path / "data", "--database", database_url) as server:
        key = publish_new_key(server.url)
        cluster.execute_sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        server.stop()
        server.start()
        assert get_lookup_status(server.url, key.public.did) == 200
        with pytest.raises(Unavailable, match="database"):
            revoke_and_verify(server.url, key)
        wait_for_write_health(server.url, False)
        cluster.execute_sql(f"ALTER DATABASE {name} RESET default_transaction_read_only")
        wait_for_write_health(server.url, True)
        revoke_and_verify(server.url, key)
