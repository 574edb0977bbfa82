-- Multi-version tables for staged writes; see store/staged_write.py. Readers use the views.

-- At most one row: the last committed generation, and the lease of the staged write in progress.
CREATE TABLE catalogue_generation (
    id INTEGER PRIMARY KEY,
    generation BIGINT NOT NULL,
    holder TEXT,
    heartbeat_count BIGINT NOT NULL
);

-- Origins whose entries are invisible, and are still to be deleted.
CREATE TABLE catalogue_deleted_origins (origin TEXT PRIMARY KEY);

CREATE TABLE catalogue_entry_versions (
    origin TEXT NOT NULL,
    entry_id TEXT NOT NULL,
    created_in BIGINT NOT NULL,
    deleted_in BIGINT,
    position BIGINT NOT NULL,
    digest BYTEA NOT NULL,
    source TEXT,
    body BYTEA NOT NULL,
    PRIMARY KEY (origin, entry_id, created_in)
);
INSERT INTO catalogue_entry_versions (origin, entry_id, created_in, position, digest, source, body)
SELECT origin, entry_id, 0, position, digest, source, body FROM catalogue_entries;
DROP TABLE catalogue_entries;
CREATE INDEX catalogue_entries_in_order ON catalogue_entry_versions (origin, position);
CREATE INDEX catalogue_entries_by_source ON catalogue_entry_versions (source, origin) WHERE source IS NOT NULL;
CREATE INDEX catalogue_entries_by_creation ON catalogue_entry_versions (created_in);
CREATE INDEX catalogue_entries_by_deletion ON catalogue_entry_versions (deleted_in) WHERE deleted_in IS NOT NULL;

-- "+ 0" keeps the query planner from using the indexes on these columns, which match nearly every row.
CREATE VIEW catalogue_entries AS
SELECT origin, entry_id, position, digest, source, body FROM catalogue_entry_versions
WHERE created_in + 0 <= (SELECT coalesce(max(generation), 0) FROM catalogue_generation)
AND (deleted_in IS NULL OR deleted_in + 0 > (SELECT coalesce(max(generation), 0) FROM catalogue_generation))
AND origin NOT IN (SELECT origin FROM catalogue_deleted_origins);

-- The total size of the origin's entries in bytes.
ALTER TABLE catalogue_origins ADD COLUMN size BIGINT NOT NULL DEFAULT 0;
UPDATE catalogue_origins SET size = (
    SELECT coalesce(sum(length(body)), 0) FROM catalogue_entry_versions WHERE origin = catalogue_origins.origin
);

CREATE TABLE catalogue_block_versions (
    position BIGINT NOT NULL,
    created_in BIGINT NOT NULL,
    deleted_in BIGINT,
    deflated BYTEA NOT NULL,
    PRIMARY KEY (position, created_in)
);
INSERT INTO catalogue_block_versions (position, created_in, deflated)
SELECT position, 0, deflated FROM catalogue_blocks;
DROP TABLE catalogue_blocks;

CREATE VIEW catalogue_blocks AS
SELECT position, deflated FROM catalogue_block_versions
WHERE created_in <= (SELECT coalesce(max(generation), 0) FROM catalogue_generation)
AND (deleted_in IS NULL OR deleted_in > (SELECT coalesce(max(generation), 0) FROM catalogue_generation));
