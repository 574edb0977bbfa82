"""No import file silently loses or merges rows."""

import csv
import io
from itertools import starmap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firsthop.core.errors import MalformedRequest
from firsthop.core.limits import DEFAULT_LIMITS
from firsthop.index.registry.import_parser import parse_import_file

HEADER = "subject,targetType,targetUrl,notes"


def format_row(number, notes=""):
    return f"a{number}.example,application/a2a-agent-card+json,https://cards.example/{number},{notes}"


def parse_subjects(lines, newline="\n"):
    file = io.StringIO(newline.join(lines), newline="")
    return [row.subject.name for _, row in parse_import_file(file, DEFAULT_LIMITS)]


@pytest.mark.parametrize("row_count", [3, 500, 5000])
@pytest.mark.parametrize("later_notes", ["", '"other', 'size 5"'])
def test_stray_quote_is_rejected_with_its_line(cli, tmp_path, row_count, later_notes):
    notes = {3: '"legacy account', 9: later_notes}
    rows = [format_row(number, notes.get(number, "")) for number in range(1, row_count + 1)]
    (tmp_path / "a.csv").write_text("\n".join([HEADER, *rows]))
    error = cli("bindings", "import", tmp_path / "a.csv", "--data", tmp_path / "data", expect=1).err
    assert 'line 4: a cell starts with "' in error
    cli("bindings", "show", "a1.example", "--data", tmp_path / "data", expect=1)


def test_rows_above_the_header_are_rejected():
    with pytest.raises(MalformedRequest, match="line 2 is a binding, but the header is on line 3"):
        parse_subjects(["Agents", format_row(1), HEADER, format_row(2)])


def test_json_rows_that_were_merged_into_one_object_are_rejected():
    members = '"subject": "{}.example", "targetType": "text/plain", "targetUrl": "https://a.example/"'
    with pytest.raises(MalformedRequest, match=r"line 1.*appears twice"):
        parse_subjects(["{" + members.format("a") + ", " + members.format("b") + "}"])


@given(st.lists(st.text('a ,"\n', max_size=4), min_size=1, max_size=6), st.sampled_from(["\n", "\r\n", "\r"]))
def test_unescaped_notes_yield_all_rows_or_an_error(notes, newline):
    try:
        subjects = parse_subjects([HEADER, *starmap(format_row, enumerate(notes))], newline)
    except MalformedRequest as problem:
        assert problem.detail.startswith("line ")
    else:
        assert subjects == [f"a{number}.example" for number in range(len(notes))]


@given(st.lists(st.sampled_from(["a", ",", '"', "\n", "https://wiki.example/", "and/or "])))
def test_escaped_notes_are_accepted(fragments):
    file = io.StringIO(newline="")
    csv.writer(file).writerow([*format_row(1).split(",")[:3], "".join(fragments)])
    assert parse_subjects([HEADER, file.getvalue(), format_row(2, '"Big" customer')]) == [
        "a1.example",
        "a2.example",
    ]
