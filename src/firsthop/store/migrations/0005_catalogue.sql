-- An origin is "local" or a peer's base URL.
CREATE TABLE catalogue_origins (
    origin TEXT PRIMARY KEY,
    version BIGINT NOT NULL,
    entry_count BIGINT NOT NULL,
    verified_at DOUBLE PRECISION NOT NULL,
    expires_at DOUBLE PRECISION
);

CREATE TABLE catalogue_entries (
    origin TEXT NOT NULL,
    entry_id TEXT NOT NULL,
    position BIGINT NOT NULL,
    digest BYTEA NOT NULL,
    source TEXT,
    body BYTEA NOT NULL,
    PRIMARY KEY (origin, entry_id)
);
CREATE INDEX catalogue_entries_in_order ON catalogue_entries (origin, position);

-- Source URLs of local entries.
CREATE TABLE catalogue_sources (
    url TEXT PRIMARY KEY,
    trusted INTEGER NOT NULL,
    refresh_seconds DOUBLE PRECISION,
    read_at DOUBLE PRECISION NOT NULL,
    tried_at DOUBLE PRECISION NOT NULL,
    error TEXT
);

-- The encoded local catalogue: one row, and the array of entries as a deflate stream in blocks.
CREATE TABLE catalogue_edition (
    origin TEXT PRIMARY KEY,
    version BIGINT NOT NULL,
    entry_count BIGINT NOT NULL,
    size BIGINT NOT NULL,
    digest TEXT NOT NULL,
    identity_stamp TEXT NOT NULL,
    generated_ms BIGINT NOT NULL
);
CREATE TABLE catalogue_blocks (position BIGINT PRIMARY KEY, deflated BYTEA NOT NULL);
