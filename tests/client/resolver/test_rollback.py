"""The revision store when its file is locked or read-only."""

import os
import sqlite3
from contextlib import closing, contextmanager

import pytest

from firsthop import FileError
from firsthop.client import home_database
from tests.support.registry_simulator import create_catalog, create_entry

SUBJECT = "orders@moon.example"


@pytest.fixture(autouse=True)
def short_lock_timeout(monkeypatch):
    monkeypatch.setattr(home_database, "_LOCK_TIMEOUT_SECONDS", 0.05)


@contextmanager
def lock_revision_store(home):
    with closing(sqlite3.connect(home / "revisions.db", isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def test_lock_timeout_raises_and_retains_revisions(
    resolver, registry, binding, home, clock, get_resolve_error
):
    current = registry.update_target(binding)
    resolver.resolve(SUBJECT)
    registry.update_target(current)
    clock.advance(1)
    with lock_revision_store(home), pytest.raises(FileError, match=r"revisions\.db \(database is locked"):
        resolver.resolve(SUBJECT)
    assert resolver.resolve(SUBJECT).notices == ()
    registry.override_response(registry.create_lookup_response(binding))
    assert get_resolve_error(resolver, fetch=False) == "stale/rollback"


def test_lock_timeout_does_not_hide_revocation_of_direct_result(
    create_resolver, sandbox, registry, binding, home, get_resolve_error
):
    catalog = create_catalog(create_entry("orders", binding.target_url))
    sandbox.site.put("https://moon.example/.well-known/ai-catalog.json", catalog)
    assert create_resolver().resolve(SUBJECT).path == "direct"
    registry.update_target(binding, status="revoked")
    with lock_revision_store(home):
        assert get_resolve_error(create_resolver(unsafe_fail_open=True)) == "file-error/file"


@pytest.mark.parametrize("is_writer_open", [True, False])
def test_read_only_home_uses_stored_revisions(
    create_resolver, registry, binding, home, monkeypatch, get_resolve_error, is_writer_open
):
    registry.update_target(binding)
    writer = create_resolver(paths="registry-only")
    writer.resolve(SUBJECT)
    if not is_writer_open:
        writer.close()
    # chmod has no effect for root, so deny write access at os.access.
    monkeypatch.setattr(os, "access", lambda _, mode: not mode & os.W_OK)
    registry.override_response(registry.create_lookup_response(binding))
    resolver = create_resolver(paths="registry-only")
    assert get_resolve_error(resolver) == "stale/rollback"
    registry.response_overrides.clear()
    assert "cannot be written" in resolver.resolve(SUBJECT).notices[0]
