"""Staged writes: atomic to readers, short transactions, and recovery from a writer that stalls or dies."""

from contextlib import ExitStack

import pytest

from firsthop.core.catalogue import serialize_entries
from firsthop.core.errors import Unavailable
from firsthop.store import entry_store, staged_write
from firsthop.store.entry_store import LOCAL
from firsthop.store.entry_writer import EntryWriter, purge_deleted_origins
from firsthop.store.staged_write import StagedWrite, open_staged_write
from tests.support.search import make_entry, store_entries

OLD_DOCUMENTS = [make_entry(f"tool{number}", "old") for number in range(30)]
NEW_DOCUMENTS = [make_entry(f"tool{number}", "new") for number in range(10, 50)]


@pytest.fixture
def index(open_index, monkeypatch):
    monkeypatch.setattr(staged_write, "STEP_ROW_COUNT", 7)
    index = open_index()
    store_entries(index, OLD_DOCUMENTS)
    return index


def read_documents(index):
    with index.db.read() as connection:
        return [entry.document for entry in entry_store.stream_entries(connection, LOCAL)]


def count_versions(index):
    with index.db.read() as connection:
        return connection.fetch_scalar("SELECT count(*) FROM catalogue_entry_versions")


def stage_new_documents(write):
    entry_writer = EntryWriter(write, LOCAL)
    entry_writer.replace_entries(serialize_entries(NEW_DOCUMENTS))
    return entry_writer


def test_staged_rows_are_invisible_until_commit_and_hold_no_lock(index):
    with open_staged_write(index.db) as write:
        entry_writer = stage_new_documents(write)
        assert count_versions(index) > len(OLD_DOCUMENTS)
        with index.db.write(entry_store.LOCK):
            assert read_documents(index) == OLD_DOCUMENTS
        with write.commit() as connection:
            entry_writer.save_origin(connection, 1)
        assert read_documents(index) == NEW_DOCUMENTS
    assert count_versions(index) == len(NEW_DOCUMENTS)


def test_failed_commit_discards_staged_rows(index):
    with pytest.raises(KeyError), open_staged_write(index.db) as write:
        stage_new_documents(write)
        with write.commit():
            raise KeyError
    assert (read_documents(index), count_versions(index)) == (OLD_DOCUMENTS, len(OLD_DOCUMENTS))


def test_stalled_writer_is_replaced_and_cannot_commit(index, monkeypatch):
    monkeypatch.setattr(staged_write, "_TIMEOUTS_PER_JOB_LEASE", 300)
    monkeypatch.setattr(StagedWrite, "_send_heartbeats", lambda *_: None)
    with ExitStack() as stack:
        stalled_write = stack.enter_context(open_staged_write(index.db))
        stage_new_documents(stalled_write)
        documents = [*OLD_DOCUMENTS, make_entry("another")]
        assert store_entries(index, documents) == (1, 0, 0)
        with pytest.raises(Unavailable, match="nothing was changed"), stalled_write.commit():
            pass
    assert (read_documents(index), count_versions(index)) == (documents, len(documents))


@pytest.mark.parametrize("is_stored_again", [False, True])
def test_deleted_origin_is_hidden_immediately_and_purged_later(index, is_stored_again):
    with index.db.write(entry_store.LOCK) as connection:
        entry_store.delete_origin(connection, LOCAL)
    assert read_documents(index) == []
    expected = NEW_DOCUMENTS if is_stored_again else []
    if is_stored_again:
        assert store_entries(index, expected) == (len(expected), 0, 0)
    purge_deleted_origins(index.db)
    assert (read_documents(index), count_versions(index)) == (expected, len(expected))
