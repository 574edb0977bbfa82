-- One row for each subject and target type that a publisher has listed. Written under the registry lock.
CREATE TABLE listings (
    id TEXT PRIMARY KEY,  -- random; changes with the target URL, which hides the entries of the previous one
    subject TEXT NOT NULL,
    target_type TEXT NOT NULL,
    target_url TEXT NOT NULL,
    binding_id TEXT NOT NULL,
    anchor TEXT NOT NULL,
    domain TEXT,
    owner TEXT NOT NULL,
    party TEXT NOT NULL,  -- the unit of quotas, such as a registered domain
    signer TEXT NOT NULL,
    statement TEXT NOT NULL,
    requested_at DOUBLE PRECISION NOT NULL,
    review TEXT NOT NULL,
    review_note TEXT NOT NULL
);
CREATE UNIQUE INDEX listings_by_subject ON listings (subject, target_type);
CREATE INDEX listings_by_party ON listings (party, review);
CREATE INDEX listings_by_review ON listings (review, requested_at);

-- The operator's decisions that also apply to later listings. Written under the registry lock.
CREATE TABLE listing_rules (
    scope TEXT NOT NULL,  -- a domain, or '#' and the keyed hash of a subject
    owner TEXT NOT NULL,  -- the approved key, or '' for a rejection
    quota BIGINT NOT NULL,
    note TEXT NOT NULL,
    PRIMARY KEY (scope, owner)
);

-- One row for each listing that has or may get entries. Written under the catalogue lock.
CREATE TABLE listing_fetches (
    listing_id TEXT PRIMARY KEY,
    binding_id TEXT NOT NULL,
    due_at DOUBLE PRECISION NOT NULL,
    fetched_at DOUBLE PRECISION,
    entry_count BIGINT NOT NULL,
    omitted_count BIGINT NOT NULL,
    etag TEXT,
    last_modified TEXT,
    body_digest TEXT,
    failing_since DOUBLE PRECISION,
    error TEXT
);

CREATE INDEX withdrawn_bindings_by_url ON bindings (target_url) WHERE status IN ('revoked', 'suspended');
