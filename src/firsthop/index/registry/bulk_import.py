"""Imports a file of bindings in bounded memory. Every row is validated before any is applied."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path

import msgspec

from firsthop.core.errors import MalformedRequest
from firsthop.files import open_utf8_file
from firsthop.index.context import Index
from firsthop.index.registry.attestation import Attestation, apply_attestations
from firsthop.index.registry.import_parser import parse_import_file
from firsthop.index.registry.transaction import RegistryTransaction
from firsthop.store.import_staging import StagingTable

ProgressFactory = Callable[[str, float | None], AbstractContextManager[Callable[[float], None]]]

_BATCH_SIZE = 250  # a withdrawal may wait for one batch
_encode_row, _decode_row = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Attestation).decode


def import_bindings(index: Index, path: Path, progress: ProgressFactory) -> Counter[str]:
    """Import the file at `path` and return the number of rows with each result.

    Transactions are short, so a running server can still revoke. An interrupted import can be run
    again. Raises MalformedRequest, with nothing imported, if any row is invalid.
    """
    results: Counter[str] = Counter()
    with closing(StagingTable()) as staging:
        with progress("Checking", None) as report_progress, open_utf8_file(path) as file:
            try:
                _stage_rows(staging, parse_import_file(file, index.limits), results, report_progress)
                _check_conflicts(staging, index.limits.bindings_per_subject)
            except MalformedRequest as problem:
                raise MalformedRequest(f"{path}: {problem.detail}. Nothing was imported") from None
        with progress("Importing", staging.count_rows()) as report_progress:
            for batch in staging.iterate_batches(_BATCH_SIZE):
                rows = [_decode_row(row) for row in batch]
                time.sleep(0.002)  # lets the server's writes acquire the lock
                results.update(index.db.retry_if_preempted(partial(_apply_batch, index, rows)))
                report_progress(len(rows))
    return results


def _apply_batch(index: Index, rows: list[Attestation]) -> Counter[str]:
    with RegistryTransaction.open(index) as transaction:
        return apply_attestations(transaction, rows)


def _stage_rows(
    staging: StagingTable,
    rows: Iterator[tuple[str, Attestation | None]],
    results: Counter[str],
    report_progress: Callable[[float], None],
) -> None:
    while batch := list(itertools.islice(rows, _BATCH_SIZE)):
        active_rows = [(location, row) for location, row in batch if row]
        results["inactive"] += len(batch) - len(active_rows)
        staging.insert_rows(
            # Bare x@y sorts last, because the file's other rows may make y a known domain.
            (row.subject.bare, row.subject.name, row.subject.type, location, _encode_row(row))
            for location, row in active_rows
        )
        report_progress(len(batch))


def _check_conflicts(staging: StagingTable, max_bindings: int) -> None:
    for rows in staging.group_duplicate_subjects():
        first_by_type: dict[str, tuple[str, Attestation]] = {}
        for location, encoded in rows:
            row = _decode_row(encoded)
            first_location, first_row = first_by_type.setdefault(row.target_type, (location, row))
            if (first_row.target_url, first_row.method) != (row.target_url, row.method):
                raise MalformedRequest(
                    f"{first_location} and {location} give {row.subject} two targets of one type"
                )
            if len(first_by_type) > max_bindings:
                raise MalformedRequest(f"{location}: {row.subject} would have over {max_bindings} bindings")
