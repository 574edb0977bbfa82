-- Changes to many bindings that have begun, and continue in short transactions.
CREATE TABLE restatements (
    kind TEXT NOT NULL,  -- 'anchor' for changed evidence, 'key' for a barred key
    name TEXT NOT NULL,
    after_id TEXT NOT NULL,  -- the last binding that is done
    updated_at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (kind, name)
);
