"""The client's local state: the home directory and the publisher's key file."""

import hashlib
import os
from pathlib import Path

import platformdirs

from firsthop.core.errors import ConfigurationError, FileError, MalformedRequest
from firsthop.core.keys import PrivateKey
from firsthop.files import create_private_file, open_utf8_file

_MAX_KEY_FILE_LENGTH = 16 * 1024


def get_home_directory(home: Path | None = None) -> Path:
    """Return `home`, else FIRSTHOP_HOME, else the user's data directory. It may not exist yet."""
    return Path(
        home or os.environ.get("FIRSTHOP_HOME") or platformdirs.user_data_dir("firsthop")
    ).expanduser()


def get_file_stem(index_url: str) -> str:
    """Return a file name stem that identifies `index_url` and is safe for any URL."""
    return hashlib.sha256(index_url.encode()).hexdigest()[:32]


def read_key_file(path: Path) -> PrivateKey:
    """Read the private JWK at `path`. Raise ConfigurationError if it is missing or invalid."""
    try:
        with open_utf8_file(path) as file:
            text = file.read(_MAX_KEY_FILE_LENGTH)
    except FileNotFoundError:
        raise FileError(f"there is no key at {path}; set --key to your key file") from None
    try:
        return PrivateKey.from_jwk(text)
    except MalformedRequest as problem:
        raise ConfigurationError(f"{path}: {problem.detail}") from None


def create_key_file(path: Path) -> PrivateKey:
    """Generate a key and write it to `path` with mode 0600. Raise ConfigurationError if `path` exists."""
    key = PrivateKey.generate()
    try:
        create_private_file(path, key.to_jwk().encode())
    except FileExistsError:
        raise ConfigurationError(f"{path} exists, and a key is never overwritten") from None
    return key
