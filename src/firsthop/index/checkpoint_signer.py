"""Signs the checkpoints of the transparency log."""

from firsthop.core import transparency_log as log_format
from firsthop.index.context import Index
from firsthop.index.identity import require_recovery_complete
from firsthop.index.rollback_detection import add_generation_line
from firsthop.index.transparency_log import compute_tree_root, get_tree_size
from firsthop.store.database import Connection


class CheckpointSigner:
    """Signs checkpoints for `index` and caches the latest one."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._cached_checkpoint: tuple[object, bytes] = None, b""

    def get_checkpoint(self, connection: Connection) -> bytes:
        """Return the signed checkpoint. Raises Unavailable while a recovery is pending.

        `connection` must be a read transaction, so that no signed entry can be rolled back.
        """
        identity, size = self._index.read_identity(connection), get_tree_size(connection)
        require_recovery_complete(identity)
        cache_key, note = self._cached_checkpoint
        if cache_key != (identity, size):
            checkpoint = log_format.Checkpoint(
                log_format.get_log_origin(identity.url), size, compute_tree_root(connection, size)
            )
            note = add_generation_line(
                self._index, connection, log_format.sign_checkpoint(checkpoint, identity.keys)
            ).encode()
            self._cached_checkpoint = (identity, size), note
        return note
