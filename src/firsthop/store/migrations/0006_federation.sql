-- PeerRow in store/peer_store.py documents the columns.
CREATE TABLE peers (
    url TEXT PRIMARY KEY,
    standing TEXT NOT NULL,
    source TEXT NOT NULL,
    added_at DOUBLE PRECISION NOT NULL,
    trusted INTEGER NOT NULL,
    introduced_by TEXT,
    depth INTEGER NOT NULL,
    revision TEXT NOT NULL,
    attempted_at DOUBLE PRECISION NOT NULL,
    retry_after DOUBLE PRECISION,
    verified_at DOUBLE PRECISION,
    expires_at DOUBLE PRECISION,
    state BYTEA NOT NULL,
    memo BYTEA
);

-- Separate from catalogue_entries, so that previews are never searchable.
CREATE TABLE peer_previews (url TEXT PRIMARY KEY, entries BYTEA NOT NULL);

-- Index URLs from crawler request headers. They are unverified, and no client address is stored.
CREATE TABLE crawlers (
    url TEXT PRIMARY KEY,
    first_seen_at DOUBLE PRECISION NOT NULL,
    last_seen_at DOUBLE PRECISION NOT NULL
);
