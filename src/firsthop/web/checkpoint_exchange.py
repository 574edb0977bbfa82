"""Checks the checkpoints that a request presents, and returns the current one to publishers."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from firsthop.core.checkpoint_header import CHECKPOINT_HEADER, decode_checkpoints, encode_checkpoints
from firsthop.core.errors import Unavailable
from firsthop.index.identity import require_recovery_complete
from firsthop.index.rollback_detection import check_presented_checkpoints
from firsthop.index.services import Services
from firsthop.web.http import Request, Response

type Handler = Callable[[Request], Awaitable[Response]]


async def check_request_checkpoints(services: Services, request: Request) -> None:
    """Stop the index if `request` presents a checkpoint that its log lacks. Raise Unavailable."""
    if notes := decode_checkpoints(request.get_header(CHECKPOINT_HEADER) or "none"):
        await asyncio.to_thread(check_presented_checkpoints, services.index, notes)


def add_checkpoint_exchange(services: Services, handler: Handler) -> Handler:
    """Wrap `handler`: a request with the header is checked first, and its response has a new checkpoint."""

    async def handle_request(request: Request) -> Response:
        if CHECKPOINT_HEADER not in request.headers:
            return await handler(request)
        await check_request_checkpoints(services, request)
        require_recovery_complete(services.index.identity)
        status, headers, body = await handler(request)
        with suppress(Unavailable):  # The write is committed, so the response must report success.
            note = await services.index.db.run_read_transaction(services.checkpoint_signer.get_checkpoint)
            headers = [*headers, (CHECKPOINT_HEADER, encode_checkpoints([note.decode()]))]
        return status, headers, body

    return handle_request
