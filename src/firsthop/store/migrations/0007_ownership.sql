CREATE TABLE ownership (
    subject TEXT PRIMARY KEY,  -- the canonical subject; after an erasure, '#' and its keyed hash in hex
    owners TEXT NOT NULL,  -- JSON: [[name, first readable event, endorser], ...]
    generation BIGINT NOT NULL,
    changed_at BIGINT,
    first_binding_id TEXT NOT NULL
);

-- 0: nobody, 1: an owner, 2: a delegate. Existing suspensions have no recorded role, and become an owner's.
ALTER TABLE bindings RENAME COLUMN paused TO suspended_by;
-- The key that named a successor in a revocation; '' if that predates this column.
ALTER TABLE bindings ADD COLUMN successor_key TEXT;
CREATE INDEX bindings_by_successor_key ON bindings (successor_key) WHERE successor_key IS NOT NULL;
CREATE INDEX expired_bindings ON bindings (expires_at) WHERE status = 'expired';

ALTER TABLE marks ADD COLUMN is_erased INTEGER NOT NULL DEFAULT 0;
UPDATE marks SET is_erased = 1 WHERE erased_owner IS NOT NULL;
