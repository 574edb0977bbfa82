"""`--search-model`, with a small model that is downloaded from Hugging Face."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from firsthop.cli.main import run_command
from firsthop.client.search import Searcher
from firsthop.core.errors import ConfigurationError, MissingDependency
from firsthop.index.search import builder, model_files
from firsthop.index.search.builder import SnapshotBuilder
from firsthop.index.search.model_files import locate_model, prepare_model
from firsthop.index.search.sentence_encoder import SentenceEncoder
from tests.support.search import make_entry
from tests.support.system import skip_or_fail, wait_until

MODEL_NAME = "Xenova/all-MiniLM-L6-v2"
TOOLS = [
    make_entry("a", "Finds a plumber"),
    make_entry("b", "Sells concert tickets"),
    make_entry("c", "Calculates income tax"),
]
PARAPHRASE = "my kitchen sink is leaking"


@pytest.fixture(scope="module")
def encoder():
    if find_spec("onnxruntime") is None:
        skip_or_fail("needs the search-model extra")
    try:
        files = locate_model(MODEL_NAME)
    except ConfigurationError as error:
        skip_or_fail(str(error))
    return SentenceEncoder(files)


def select_encoder(harness, encoder):
    harness.builder = SnapshotBuilder(harness.index.db, harness.directory, encoder)


def test_held_out_queries_reach_ndcg_target(harness, encoder):
    """The benchmark also measures examples and BFCL, which take a minute to encode."""
    select_encoder(harness, encoder)
    assert harness.measure_ndcg("toole", 0) >= 0.70


def test_examples_are_encoded(harness, encoder):
    select_encoder(harness, encoder)
    harness.index_entries([*TOOLS[1:], make_entry("d", "Handles a request", examples=["Find a plumber"])])
    harness.finish_encoding()
    assert harness.search_names(PARAPHRASE) == ["d"]


def test_model_can_be_added_and_removed_without_analysing_entries_again(harness, encoder):
    harness.index_entries(TOOLS)
    default_results = harness.run_query(PARAPHRASE)
    select_encoder(harness, encoder)
    assert harness.builder.update_snapshot() == 0
    harness.finish_encoding()
    assert harness.search_names(PARAPHRASE) == ["a"] and harness.run_query(PARAPHRASE) != default_results
    assert [harness.run_query(intent).total for intent in ("qwrtzp zxcvbn", "?!", "🦄", "鬱蒼")] == [0] * 4
    select_encoder(harness, None)
    assert harness.builder.update_snapshot() == 0
    assert harness.run_query(PARAPHRASE) == default_results


def test_entries_are_searchable_before_they_are_encoded_and_are_encoded_once(harness, encoder, monkeypatch):
    monkeypatch.setattr(builder, "_ENCODING_SECONDS_PER_BUILD", 0)  # one entry per build
    select_encoder(harness, encoder)
    harness.index_entries(TOOLS)
    assert harness.search_names("income tax") == ["c"] and not harness.run_query().complete
    select_encoder(harness, encoder)  # as after a restart
    harness.builder.update_snapshot()
    harness.builder.update_snapshot()
    assert harness.run_query().complete
    harness.index_entries([*TOOLS[1:], make_entry("d", "Finds a plumber")])
    assert harness.run_query().complete and harness.search_names(PARAPHRASE) == ["d"]


def test_name_and_directory_select_the_same_files(encoder):
    assert locate_model(prepare_model(encoder.files.directory)) == encoder.files


def test_directory_without_a_model_is_rejected(tmp_path):
    with pytest.raises(ConfigurationError, match=r"must contain tokenizer\.json and one of onnx/"):
        locate_model(str(tmp_path))


def test_missing_directory_is_rejected(tmp_path):
    with pytest.raises(ConfigurationError, match="is not a directory, and cannot be downloaded"):
        locate_model(str(tmp_path / "missing"))


def test_corrupt_model_is_rejected(tmp_path, encoder):
    Path(encoder.files.directory, "tokenizer.json").copy_into(tmp_path)
    (tmp_path / "model.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ConfigurationError, match="does not run"):
        prepare_model(str(tmp_path))


def test_missing_extra_is_explained(monkeypatch):
    monkeypatch.setattr(model_files, "find_spec", lambda name: None)
    with pytest.raises(MissingDependency, match=r"\[search-model\].*use Python 3\.14"):
        prepare_model(MODEL_NAME)


def test_server_uses_model_directory_from_option(serve, encoder, tmp_path):
    server = serve("--search-model", encoder.files.directory, "--limit", "search_wait=60")
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    assert run_command(["catalogue", "add", str(tmp_path / "tools.json"), "--data", str(server.data)]) == 0
    with Searcher(server.url) as searcher:
        wait_until(lambda: searcher.search().complete)
        assert [match.name for match in searcher.search(PARAPHRASE).matches] == ["a"]
