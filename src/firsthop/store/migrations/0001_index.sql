-- Both engines run this SQL, since SQLite accepts PostgreSQL's type names. Times are Unix seconds.

CREATE TABLE meta (name TEXT PRIMARY KEY, value BYTEA NOT NULL);

CREATE TABLE jobs (
    name TEXT PRIMARY KEY,
    finished_at DOUBLE PRECISION NOT NULL,
    holder TEXT,
    heartbeat_at DOUBLE PRECISION NOT NULL
);

CREATE TABLE operator_tokens (name TEXT PRIMARY KEY, digest BYTEA NOT NULL UNIQUE, created_at BIGINT NOT NULL);
