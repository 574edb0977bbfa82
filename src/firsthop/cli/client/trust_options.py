"""Options that configure the trusted signers of descriptors."""

import os.path
from pathlib import Path

from firsthop.cli.options import create_option_group, option
from firsthop.client.descriptor_checks import Trust
from firsthop.core.errors import FileError
from firsthop.files import open_utf8_file


def _load_key_text(key_or_path: str) -> str:
    if not os.path.exists(key_or_path):  # noqa: PTH110 (Path.exists raises on overlong names)
        if "." in key_or_path and not key_or_path.startswith("{"):
            raise FileError(f"--trust-key: there is no file {key_or_path}")
        return key_or_path
    with open_utf8_file(Path(key_or_path)) as file:
        return file.read()


def _build_trust(trust_key: tuple[str, ...], trust_issuer: tuple[str, ...], require_signature: bool) -> Trust:
    return Trust(map(_load_key_text, trust_key), trust_issuer, require_signature)


trust_options = create_option_group(
    "trust",
    _build_trust,
    option(
        "--trust-key",
        multiple=True,
        metavar="KEY|FILE",
        help="A key that may sign cards and credentials: a did:key, or a JWK, JWK set or PEM file.",
    ),
    option(
        "--trust-issuer",
        multiple=True,
        metavar="DID|URL",
        help="A did:web, did:key or https site whose signatures and credentials are trusted.",
    ),
    option(
        "--require-signature",
        is_flag=True,
        help="Refuse a descriptor that none of those signed (or, if none is given, the subject itself).",
    ),
)
