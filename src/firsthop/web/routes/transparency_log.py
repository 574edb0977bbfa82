"""Routes of the transparency log under /log/, as specified by C2SP tlog-tiles."""

import msgspec

from firsthop.core import transparency_log
from firsthop.index.transparency_log import encode_tile
from firsthop.store import witness_store
from firsthop.store.database import Connection
from firsthop.web.checkpoint_exchange import check_request_checkpoints
from firsthop.web.http import ANY_ORIGIN, Request, Response, Route
from firsthop.web.services import WebServices

_TEXT, _BINARY = "text/plain; charset=utf-8", "application/octet-stream"
_CHECKPOINT_HEADERS = [("content-type", _TEXT), ("cache-control", "no-cache"), ANY_ORIGIN]
_COSIGNED_HEADERS = [("content-type", "application/json"), ("cache-control", "no-cache"), ANY_ORIGIN]
_TILE_HEADERS = [("content-type", _BINARY), ("cache-control", "max-age=31536000, immutable"), ANY_ORIGIN]


def create_log_routes(services: WebServices) -> list[Route]:
    """Return the checkpoint and tile routes."""
    index = services.index

    def read_checkpoint(connection: Connection) -> bytes:
        note = services.checkpoint_signer.get_checkpoint(connection)
        for item in witness_store.get_witnessing(connection).checkpoints if index.settings.witnesses else ():
            if item.note.encode() == note:
                return item.format_note().encode()
        return note

    async def get_cosigned_checkpoints(request: Request) -> Response:
        witnessing = await index.db.run_read_transaction(witness_store.get_witnessing)
        notes = transparency_log.CosignedNotes([item.format_note() for item in witnessing.checkpoints])
        return 200, _COSIGNED_HEADERS, msgspec.json.encode(notes)

    async def get_checkpoint(request: Request) -> Response:
        # Signed first: an auditor whose checkpoint stops the index needs this one as evidence of the fork.
        note = await index.db.run_read_transaction(read_checkpoint)
        await check_request_checkpoints(services, request)
        return 200, _CHECKPOINT_HEADERS, note

    async def get_tile(request: Request) -> Response:
        tile, is_entry_bundle = transparency_log.parse_tile_path("tile/" + request.path_parameters["tile"])
        return 200, _TILE_HEADERS, await index.db.run_read_transaction(encode_tile, tile, is_entry_bundle)

    return [
        Route("GET", "/log/checkpoint", get_checkpoint, "The log's signed size and root", media_type=_TEXT),
        Route(
            "GET",
            "/log/cosigned",
            get_cosigned_checkpoints,
            "The newest checkpoints that witnesses cosigned",
            response=transparency_log.CosignedNotes,
        ),
        Route("GET", "/log/tile/{tile:path}", get_tile, "A tile of hashes or of entries", media_type=_BINARY),
    ]
