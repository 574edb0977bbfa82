"""Finds or downloads the files of the sentence encoder that `--search-model` names."""

import multiprocessing
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import msgspec

from firsthop.core.errors import ConfigurationError, MissingDependency, Reason

TOKENIZER_FILE = "tokenizer.json"
POOLING_FILE = "1_Pooling/config.json"
_ONNX_FILES = ("onnx/model_quantized.onnx", "model_quantized.onnx", "onnx/model.onnx", "model.onnx")
"""In order of preference."""
_EXAMPLE_MODEL = "Xenova/all-MiniLM-L6-v2"


class ModelFiles(msgspec.Struct, frozen=True):
    """The location of a model. Equal values produce equal vectors."""

    directory: str
    onnx_file: str
    size: int
    modified_at_ns: int


def prepare_model(name: str) -> str:
    """Download the model `name` if necessary, check that it runs, and return its directory.

    A subprocess does the work, so that the caller does not keep the libraries in memory.
    Raises MissingDependency and ConfigurationError.
    """
    _require_onnxruntime()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_check_model, name).result()
        except BrokenProcessPool:
            raise ConfigurationError(f"--search-model {name}: the process that loads it exited") from None


def locate_model(name: str) -> ModelFiles:
    """Return the files in the directory `name`, or else of the Hugging Face repository `name`.

    A model that is already in the Hugging Face cache needs no request. Raises ConfigurationError.
    """
    directory = Path(name).expanduser()
    if not directory.is_dir():
        directory = _download_model(name)
    if files := _find_model_files(directory):
        return files
    raise _create_layout_error(name)


def _require_onnxruntime() -> None:
    if find_spec("onnxruntime") is None:
        message = (
            '--search-model needs onnxruntime: in a firsthop checkout, run pip install ".[search-model]"'
        )
        message += ". Its release 1.32 has no build for Python 3.15, so use Python 3.14 if pip finds none"
        raise MissingDependency(message, reason=Reason.MISSING_EXTRA)


def _check_model(name: str) -> str:
    from firsthop.index.search.sentence_encoder import SentenceEncoder

    return SentenceEncoder(locate_model(name)).files.directory


def _find_model_files(directory: Path) -> ModelFiles | None:
    for onnx_file in _ONNX_FILES:
        if (directory / onnx_file).is_file() and (directory / TOKENIZER_FILE).is_file():
            stat = (directory / onnx_file).stat()
            return ModelFiles(str(directory.absolute()), onnx_file, stat.st_size, stat.st_mtime_ns)
    return None


def _download_model(name: str) -> Path:
    import huggingface_hub

    try:
        cached_path = huggingface_hub.try_to_load_from_cache(name, TOKENIZER_FILE)
        if isinstance(cached_path, str) and _find_model_files(Path(cached_path).parent):
            return Path(cached_path).parent
        file_names = {file.rfilename for file in huggingface_hub.model_info(name).siblings or ()}
        if onnx_file := next(filter(file_names.__contains__, _ONNX_FILES), None):
            patterns = [TOKENIZER_FILE, POOLING_FILE, onnx_file, f"{onnx_file}_data"]
            return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the library's errors and its HTTP client's have no common base class
        cause = str(error).strip().partition("\n")[0]
        raise ConfigurationError(
            f"--search-model {name} is not a directory, and cannot be downloaded from Hugging Face: {cause}"
        ) from error
    raise _create_layout_error(name)


def _create_layout_error(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"--search-model {name} must contain {TOKENIZER_FILE} and one of {', '.join(_ONNX_FILES)}, "
        f"as {_EXAMPLE_MODEL} does"
    )
