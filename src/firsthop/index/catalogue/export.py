"""Exports the catalogue as a signed static site."""

from pathlib import Path

import msgspec

from firsthop.core.formatting import format_time
from firsthop.files import write_atomically
from firsthop.index.catalogue.builds import (
    encode_signed_prefix,
    format_generated_at,
    iterate_plain_document,
    publish_catalogue,
)
from firsthop.index.catalogue.discovery import build_catalogue_members, build_discovery_documents
from firsthop.index.context import Index
from firsthop.store import build_store, peer_store

_FILE_NAMES_BY_ARRAY = {"capabilities": "catalogue.json", "tools": "tools.json"}
_WORLD_READABLE_MODE = 0o644


class ExportResult(msgspec.Struct, rename="camel"):
    """Summary of an export. Readers reject the exported catalogue from `too_old_at` on."""

    url: str
    key: str
    entries: int
    generated_at: str
    too_old_at: str
    files: list[str]


def export_catalogue(index: Index, output_directory: Path, url: str) -> ExportResult:
    """Write the catalogue and discovery documents to `output_directory`, to be served at `url`.

    Other files in the directory are not modified. Raises OSError if a file cannot be written.
    """
    publish_catalogue(index, force_resign=True)
    with index.db.read() as connection:
        identity, build = index.read_identity(connection), build_store.require_build(connection)
        for array_name, name in _FILE_NAMES_BY_ARRAY.items():
            with write_atomically(output_directory / name, _WORLD_READABLE_MODE) as file:
                file.writelines(
                    iterate_plain_document(connection, encode_signed_prefix(identity, build, array_name))
                )
        members = build_catalogue_members(build, *(f"{url}/{name}" for name in _FILE_NAMES_BY_ARRAY.values()))
        documents = build_discovery_documents(
            index.settings.name, identity, members, peer_store.list_admitted_urls(connection)
        )
    for path, body in documents.items():
        with write_atomically(output_directory / path.lstrip("/"), _WORLD_READABLE_MODE) as file:
            file.write(body)
    return ExportResult(
        url=url,
        key=identity.keys[0].public.base64,
        entries=build.entry_count,
        generated_at=format_generated_at(build),
        too_old_at=format_time(build.generated_ms / 1000 + index.limits.catalogue_max_age),
        files=[*(path.lstrip("/") for path in documents), *_FILE_NAMES_BY_ARRAY.values()],
    )
