"""Runs an ONNX sentence encoder. It needs the `search-model` extra."""

from pathlib import Path

import msgspec
import numpy as np
from tokenizers import Tokenizer, Truncation

from firsthop.core.errors import ConfigurationError
from firsthop.index.search.embeddings import MIN_LETTERS_PER_TOKEN
from firsthop.index.search.entry_text import EntryText
from firsthop.index.search.model_files import POOLING_FILE, TOKENIZER_FILE, ModelFiles
from firsthop.index.search.tokenizer import MAX_FIELD_LENGTH
from firsthop.index.search.vectors import Vector, normalize_vectors

MAX_QUERY_TOKEN_COUNT = 96
_MAX_ENTRY_TOKEN_COUNT = 128
_EXAMPLES_WEIGHT = 1.5
"""Relative to 1 for the other text of an entry."""
_UNKNOWN_TOKENS = ("[UNK]", "<unk>")
_UNRELATED_TEXTS = (
    "Convert a spreadsheet to PDF",
    "Will it snow this weekend?",
    "Restart the database server",
    "A recipe for lentil soup",
    "Who won the football match?",
    "Calculate the tax on my salary",
)


class SentenceEncoder:
    """Encodes text with the model in `files`, on one thread. Raises ConfigurationError if it does not run."""

    def __init__(self, files: ModelFiles) -> None:
        self.files, directory = files, Path(files.directory)
        try:
            import onnxruntime

            onnxruntime.disable_telemetry_events()
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            self._session = onnxruntime.InferenceSession(
                directory / files.onnx_file, options, providers=["CPUExecutionProvider"]
            )
            self._input_names = [model_input.name for model_input in self._session.get_inputs()]
            self._tokenizer = Tokenizer.from_file(str(directory / TOKENIZER_FILE)).compile()
            self._unknown_ids = set(map(self._tokenizer.token_to_id, _UNKNOWN_TOKENS))
            self._uses_first_token = _is_first_token_pooling(directory / POOLING_FILE)
            vectors = np.array([self.encode_text(text, MAX_QUERY_TOKEN_COUNT) for text in _UNRELATED_TEXTS])
            self.dimensions: int = vectors.shape[1]
            self._baseline = float((vectors @ vectors.T)[np.triu_indices(len(vectors), 1)].mean())
        except Exception as error:  # both libraries raise direct subclasses of Exception
            raise ConfigurationError(f"the search model in {directory} does not run: {error}") from error

    def encode_text(self, text: str, max_token_count: int) -> Vector:
        """Return the unit vector of `text`, zero-padded to a multiple of 64 dimensions.

        Text is not batched, because a quantized model's output would depend on the rest of the batch.
        """
        encoding = self._tokenizer.encode(
            text[:MAX_FIELD_LENGTH], padding=None, truncation=Truncation(max_token_count)
        )
        inputs = {
            "input_ids": encoding.ids,
            "attention_mask": encoding.attention_mask,
            "token_type_ids": encoding.type_ids,
        }
        feed = {name: np.array([inputs[name]], np.int64) for name in self._input_names}
        token_vectors = np.atleast_2d(self._session.run(None, feed)[0][0]).astype(np.float32)
        vector = token_vectors[0] if self._uses_first_token else token_vectors.mean(axis=0)
        return np.pad(normalize_vectors(vector), (0, -len(vector) % 64))

    def encode_entry(self, text: EntryText) -> Vector:
        """Return the unit vector of an entry. Each example is encoded separately, as a query would be."""
        vector = self.encode_text(text.sentences, _MAX_ENTRY_TOKEN_COUNT)
        if examples := dict.fromkeys(text.examples):
            example_vectors = [self.encode_text(example, MAX_QUERY_TOKEN_COUNT) for example in examples]
            vector += _EXAMPLES_WEIGHT * normalize_vectors(np.sum(example_vectors, axis=0))
        return normalize_vectors(vector)

    def is_in_vocabulary(self, text: str) -> bool:
        """Return whether the model knows most tokens of `text`. All unknown texts have similar vectors."""
        token_ids = self._encode_token_ids(text)
        return 2 * sum(token_id in self._unknown_ids for token_id in token_ids) < len(token_ids)

    def is_plausible_word(self, word: str) -> bool:
        """Return whether `word` looks like one of the model's languages rather than random ASCII letters."""
        if not word.isascii():
            return True
        return not word.isdigit() and len(word) >= MIN_LETTERS_PER_TOKEN * len(self._encode_token_ids(word))

    def calibrate_cosines(self, cosines: Vector) -> Vector:
        """Rescale `cosines` so that unrelated texts score about 0, although some models give them 0.8."""
        return (cosines - self._baseline) / max(1 - self._baseline, 1e-6)

    def _encode_token_ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text[:MAX_FIELD_LENGTH], add_special_tokens=False, padding=None).ids


def _is_first_token_pooling(path: Path) -> bool:
    return path.exists() and bool(msgspec.json.decode(path.read_bytes()).get("pooling_mode_cls_token"))
