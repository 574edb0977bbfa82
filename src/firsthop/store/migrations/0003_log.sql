-- Level 0 holds the log's entries, and each level above it the roots of the full tiles below.
-- A row is a run of one tile's items, ending before position `stop`. A full tile is a single row.
CREATE TABLE log_runs (
    level INTEGER NOT NULL,
    stop BIGINT NOT NULL,
    items BYTEA NOT NULL,
    PRIMARY KEY (level, stop)
);
