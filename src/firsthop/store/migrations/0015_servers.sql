-- Sources' own documents, the view of entries by server, and mirrors. See store/versioned_tables.py.

CREATE TABLE catalogue_record_versions (
    record_id TEXT NOT NULL,
    source TEXT NOT NULL,
    version_id TEXT NOT NULL,
    created_in BIGINT NOT NULL,
    deleted_in BIGINT,
    digest BYTEA NOT NULL,
    body BYTEA NOT NULL,
    PRIMARY KEY (record_id, source, version_id, created_in)
);
CREATE INDEX catalogue_records_by_source ON catalogue_record_versions (source);
CREATE INDEX catalogue_records_by_creation ON catalogue_record_versions (created_in);
CREATE INDEX catalogue_records_by_deletion ON catalogue_record_versions (deleted_in) WHERE deleted_in IS NOT NULL;

CREATE VIEW catalogue_records AS
SELECT record_id, source, version_id, digest, body FROM catalogue_record_versions
WHERE created_in + 0 <= (SELECT coalesce(max(generation), 0) FROM catalogue_generation)
AND (deleted_in IS NULL OR deleted_in + 0 > (SELECT coalesce(max(generation), 0) FROM catalogue_generation));

-- Derived from entries and records. ServerRow in store/server_store.py documents the columns.
CREATE TABLE catalogue_server_versions (
    origin TEXT NOT NULL,
    server_id TEXT NOT NULL,
    created_in BIGINT NOT NULL,
    deleted_in BIGINT,
    digest BYTEA NOT NULL,
    precedence INTEGER NOT NULL,
    source TEXT NOT NULL,
    record_id TEXT NOT NULL,
    registry_name TEXT,
    entry_id TEXT,
    changed_ms BIGINT NOT NULL,
    entry_ids TEXT NOT NULL,
    PRIMARY KEY (origin, server_id, created_in)
);
CREATE INDEX catalogue_servers_by_name ON catalogue_server_versions (registry_name) WHERE registry_name IS NOT NULL;
CREATE INDEX catalogue_servers_by_creation ON catalogue_server_versions (created_in);
CREATE INDEX catalogue_servers_by_deletion ON catalogue_server_versions (deleted_in) WHERE deleted_in IS NOT NULL;

CREATE VIEW catalogue_servers AS
SELECT origin, server_id, digest, precedence, source, record_id, registry_name, entry_id, changed_ms, entry_ids
FROM catalogue_server_versions
WHERE created_in + 0 <= (SELECT coalesce(max(generation), 0) FROM catalogue_generation)
AND (deleted_in IS NULL OR deleted_in + 0 > (SELECT coalesce(max(generation), 0) FROM catalogue_generation));

-- For each origin, the `version` in catalogue_origins from which its servers were derived.
CREATE TABLE catalogue_server_origins (origin TEXT PRIMARY KEY, version BIGINT NOT NULL);

-- Derived with the servers. ReleaseRow in store/release_store.py documents the columns.
CREATE TABLE mcp_release_versions (
    name TEXT NOT NULL,
    version TEXT NOT NULL,
    origin TEXT NOT NULL,
    server_id TEXT NOT NULL,
    created_in BIGINT NOT NULL,
    deleted_in BIGINT,
    state INTEGER NOT NULL,
    is_latest INTEGER NOT NULL,
    precedence INTEGER NOT NULL,
    published_ms BIGINT NOT NULL,
    changed_ms BIGINT NOT NULL,
    digest BYTEA NOT NULL,
    body BYTEA NOT NULL,
    PRIMARY KEY (name, version, origin, server_id, created_in)
);
CREATE INDEX mcp_releases_latest ON mcp_release_versions (name, version) WHERE is_latest = 1;
CREATE INDEX mcp_releases_by_server ON mcp_release_versions (server_id);
CREATE INDEX mcp_releases_by_change ON mcp_release_versions (changed_ms);
CREATE INDEX mcp_releases_by_creation ON mcp_release_versions (created_in);
CREATE INDEX mcp_releases_by_deletion ON mcp_release_versions (deleted_in) WHERE deleted_in IS NOT NULL;

CREATE VIEW mcp_releases AS
SELECT name, version, origin, server_id, state, is_latest, precedence, published_ms, changed_ms, digest, body
FROM mcp_release_versions
WHERE created_in + 0 <= (SELECT coalesce(max(generation), 0) FROM catalogue_generation)
AND (deleted_in IS NULL OR deleted_in + 0 > (SELECT coalesce(max(generation), 0) FROM catalogue_generation));

-- `state` is a Mirror of store/mirror_store.py, as JSON.
CREATE TABLE catalogue_mirrors (url TEXT PRIMARY KEY, state BYTEA NOT NULL);
