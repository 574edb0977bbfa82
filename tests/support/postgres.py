"""A temporary PostgreSQL cluster on a free loopback port."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from firsthop.demo.index_process import reserve_port
from tests.support.system import require_program, wait_until


class PostgresCluster:
    def __init__(self, launcher=(), *, standby_of=None, parent_directory=None):
        self.bin = (
            Path(require_program("initdb", *sorted(Path("/usr/lib/postgresql").glob("*/bin"))))
            .resolve()
            .parent
        )
        self.directory = Path(tempfile.mkdtemp(prefix="firsthop-pg-", dir=parent_directory))
        self.port = reserve_port()
        self._launcher, self._primary = launcher, standby_of
        self._names = itertools.count()
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self.directory, self._user)

    def __enter__(self):
        if self._primary:
            self.run_program(
                "pg_basebackup", "-D", "data", "-d", self._primary.get_url(), "-R", "-c", "fast", "--no-sync"
            )
        else:
            self.run_program(
                "initdb", "-D", "data", "-U", "firsthop", "-A", "trust", "-E", "UTF8", "--no-sync"
            )
        return self.start()

    def __exit__(self, *_):
        self.stop(check=False)
        shutil.rmtree(self.directory)

    def run_program(self, name, *arguments, check=True):
        command = [*self._launcher, self.bin / name, *arguments]
        subprocess.run(command, cwd=self.directory, user=self._user, check=check, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories="
        self.run_program("pg_ctl", "-D", "data", "-l", "log", "-w", "-o", options, "start")
        return self

    def stop(self, check=True):
        self.run_program("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop", check=check)

    def get_url(self, name="postgres"):
        return f"postgresql://firsthop@127.0.0.1:{self.port}/{name}"

    def create_database(self):
        name = f"test{next(self._names)}"
        self.execute_sql(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def execute_sql(self, statement):
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def get_max_database_bytes(self):
        return self.execute_sql("SELECT max(pg_database_size(oid)) FROM pg_database")[0][0]

    @contextmanager
    def pause_replay(self):
        self.execute_sql("SELECT pg_wal_replay_pause()")
        try:
            wait_until(lambda: self.execute_sql("SELECT pg_get_wal_replay_pause_state()") == [("paused",)])
            yield
        finally:
            self.execute_sql("SELECT pg_wal_replay_resume()")

    def promote(self):
        self.run_program("pg_ctl", "-D", "data", "-w", "promote")
