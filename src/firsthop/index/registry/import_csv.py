"""Reads the records of a CSV file of bindings, and rejects quoting that would hide rows."""

import csv
import re
from collections.abc import Iterable, Iterator

from firsthop.core.errors import MalformedRequest

_CELL_START = r"""(?:^|[,;\t|])[ "]*"""
_MEDIA_TYPE_CELL = re.compile(_CELL_START + r"(?:(?:application|text)/|[a-z]+/[\w.-]+\+)\w", re.IGNORECASE)
_URL_CELL = re.compile(_CELL_START + r"(?:https?://|dns:)", re.IGNORECASE)


def resembles_binding(line: str) -> bool:
    """Return whether `line` has a media type cell and a URL cell, regardless of quoting."""
    return bool(_URL_CELL.search(line) and _MEDIA_TYPE_CELL.search(line))


def read_csv_records(
    lines: Iterable[str], delimiter: str, first_line_number: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each record in `lines`.

    Raises MalformedRequest if a quoted cell is never closed or contains another binding's line. The csv
    module's strict mode is no substitute: it accepts two stray quotes that enclose rows, and rejects
    harmless text after a closing quote.
    """
    record_lines: list[str] = []
    is_exhausted, line_number = False, first_line_number

    def track_lines() -> Iterator[str]:
        nonlocal is_exhausted
        for line in lines:
            record_lines.append(line)
            yield line
        is_exhausted = True

    try:
        for cells in csv.reader(track_lines(), delimiter=delimiter, skipinitialspace=True):
            # The reader requests a line beyond the last one only from inside a quoted cell.
            if is_exhausted or (len(record_lines) > 1 and sum(map(resembles_binding, record_lines)) > 1):
                raise _build_quote_error(line_number)
            yield line_number, cells
            line_number += len(record_lines)
            record_lines.clear()
    except csv.Error as error:
        if len(record_lines) > 1:
            raise _build_quote_error(line_number) from None
        raise MalformedRequest(f"line {line_number}: {error}") from None


def _build_quote_error(line_number: int) -> MalformedRequest:
    return MalformedRequest(
        f'line {line_number}: a cell starts with " and is not closed before the next row; close or remove it'
    )
