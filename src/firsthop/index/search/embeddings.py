"""The static embeddings in the wordllama package.

Only its data files are used: importing the package is slow and configures logging.
"""

import importlib.util
import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer

DIMENSIONS = 256

MIN_LETTERS_PER_TOKEN = 2.6
"""Natural words split into a few long subword tokens, and random letters into many short ones."""


class StaticEmbeddings:
    """The subword tokenizer, and `weights`, which has one row for each subword ID."""

    def __init__(self) -> None:
        spec = importlib.util.find_spec("wordllama")
        assert spec and spec.origin, "wordllama is a dependency"
        package_directory = Path(spec.origin).parent
        tokenizer_path = package_directory / "tokenizers" / "l2_supercat_tokenizer_config.json"
        self._tokenizer = Tokenizer.from_file(str(tokenizer_path)).compile()
        self.weights = _map_weights(package_directory / "weights" / f"l2_supercat_{DIMENSIONS}.safetensors")

    def encode_subword_ids(self, word: str) -> tuple[int, ...]:
        """Return the subword IDs of `word`. A number or non-ASCII word has none: the model is English."""
        if not word.isascii() or word.isdigit():
            return ()
        return tuple(self._tokenizer.encode(word, add_special_tokens=False).ids)

    def is_plausible_word(self, word: str) -> bool:
        """Return whether `word` looks like English rather than random letters."""
        token_count = len(self.encode_subword_ids(word))
        return token_count > 0 and (token_count == 1 or len(word) >= MIN_LETTERS_PER_TOKEN * token_count)


def _map_weights(path: Path) -> NDArray[np.float16]:
    """Memory-map the only tensor in `path`, so that processes share it. The library's loader copies it."""
    with safe_open(path, "numpy") as file:
        [tensor] = map(file.get_slice, file.keys())
        shape = tuple(tensor.get_shape())
        assert tensor.get_dtype() == "F16"
    # The format allows no gaps or trailing bytes, so the tensor ends at the end of the file.
    offset = path.stat().st_size - 2 * math.prod(shape)
    return np.asarray(np.memmap(path, "<f2", "r", offset, shape))
