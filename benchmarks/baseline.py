"""The baseline: a minimal ASGI handler on Granian that returns a precomputed body from SQLite."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from functools import cache

import msgspec

HEADERS = [(b"content-type", b"application/ai-catalog+json")]


@cache
def _get_cursor():
    connection = sqlite3.connect(os.environ["BASELINE_DATABASE"])
    connection.execute("PRAGMA mmap_size = 1099511627776")
    return connection.cursor()


async def handle_request(scope, receive, send):
    message = await receive()
    body = message["body"]
    while message.get("more_body"):
        message = await receive()
        body += message["body"]
    identity = msgspec.json.decode(body)["identity"]
    (response_body,) = (
        _get_cursor().execute("SELECT body FROM answers WHERE identity = ?", (identity,)).fetchone()
    )
    await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
    await send({"type": "http.response.body", "body": response_body})


def build_database(path, identities, body_bytes):
    temporary_path = path.with_suffix(".part")
    temporary_path.unlink(missing_ok=True)
    body = json.dumps("x" * (body_bytes - 2)).encode()
    with closing(sqlite3.connect(temporary_path)) as connection:
        connection.execute("PRAGMA page_size = 8192")
        connection.execute("CREATE TABLE answers (identity TEXT PRIMARY KEY, body BLOB)")
        connection.executemany("INSERT INTO answers VALUES (?, ?)", ((name, body) for name in identities))
        connection.commit()
        connection.execute("PRAGMA journal_mode = WAL")
    temporary_path.rename(path)


@contextmanager
def run_server(path, port, launcher):
    options = ["--interface", "asginl", "--no-ws", "--no-log", "--port", str(port)]
    command = [*launcher, sys.executable, "-m", "granian", *options, "benchmarks.baseline:handle_request"]
    with subprocess.Popen(command, env=os.environ | {"BASELINE_DATABASE": str(path)}) as process:
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
