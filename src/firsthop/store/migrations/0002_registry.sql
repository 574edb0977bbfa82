-- `entry` is the signed target, as served. Most other columns duplicate its members, for indexing.
CREATE TABLE bindings (
    id TEXT PRIMARY KEY,
    subject TEXT NOT NULL,
    subject_type TEXT NOT NULL,
    is_current INTEGER NOT NULL,  -- 0 once a later publish has replaced it
    status TEXT NOT NULL,
    not_before BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    epoch BIGINT NOT NULL,
    revision BIGINT NOT NULL,
    method TEXT NOT NULL,
    target_url TEXT NOT NULL,
    anchor TEXT NOT NULL,
    domain TEXT,
    owner TEXT NOT NULL,  -- a did:key, a platform account, or '' for an operator's attestation
    publisher TEXT NOT NULL,
    paused INTEGER NOT NULL,
    ends_at BIGINT,
    entry BYTEA NOT NULL
);
CREATE INDEX bindings_by_subject ON bindings (subject, is_current);
CREATE INDEX bindings_by_revision ON bindings (revision);
CREATE INDEX bindings_by_expiry ON bindings (expires_at) WHERE status = 'active';
CREATE INDEX bindings_by_owner ON bindings (owner, id) WHERE owner <> '' AND is_current = 1;
CREATE INDEX bindings_by_publisher ON bindings (publisher, id) WHERE publisher <> owner AND is_current = 1;
CREATE INDEX bindings_by_anchor ON bindings (anchor, id) WHERE owner <> '' AND is_current = 1;
CREATE INDEX mailboxes_by_domain ON bindings (domain) WHERE subject_type = 'email' AND status = 'active';

CREATE TABLE known_domains (domain TEXT PRIMARY KEY);

-- An anchor is the scope of the evidence: the domain for names under a domain, otherwise the subject.
CREATE TABLE grants (
    anchor TEXT NOT NULL,
    owner TEXT NOT NULL,
    type TEXT NOT NULL,
    index_url TEXT NOT NULL,
    evidence_url TEXT,
    lowest_sequence BIGINT NOT NULL,
    checked_at DOUBLE PRECISION NOT NULL,
    expires_at BIGINT NOT NULL,
    gone TEXT,  -- why the evidence no longer authorizes this owner; NULL while it does
    reminder TEXT,  -- the digest of the renewal link that was mailed
    PRIMARY KEY (anchor, owner)
);
CREATE INDEX mailbox_grants_by_expiry ON grants (expires_at) WHERE anchor LIKE 'mailto:%';
CREATE INDEX grants_by_reminder ON grants (reminder) WHERE reminder IS NOT NULL;

CREATE TABLE rechecks (anchor TEXT PRIMARY KEY, due_at BIGINT NOT NULL, failures INTEGER NOT NULL, finding TEXT);
CREATE INDEX rechecks_by_time ON rechecks (due_at);

CREATE TABLE delegations (
    subject TEXT NOT NULL,
    delegate TEXT NOT NULL,
    anchor TEXT NOT NULL,
    owner TEXT NOT NULL,
    signer TEXT NOT NULL,  -- the owner itself, unless that is an account
    sequence BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    token TEXT NOT NULL,
    PRIMARY KEY (subject, delegate)
);
CREATE INDEX delegations_by_signer ON delegations (signer);
CREATE INDEX delegations_by_delegate ON delegations (delegate);
CREATE INDEX delegations_by_anchor ON delegations (anchor);

CREATE TABLE claims (
    publisher TEXT NOT NULL,
    subject TEXT NOT NULL,
    target_type TEXT NOT NULL,
    target_url TEXT NOT NULL,
    finding TEXT NOT NULL,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (publisher, subject)
);
CREATE INDEX claims_by_expiry ON claims (expires_at);

-- The tables below use keyed hashes as primary keys, so that their rows can remain after an erasure.
CREATE TABLE counters (
    fingerprint BYTEA PRIMARY KEY,
    sequence BIGINT NOT NULL,
    statement_digest TEXT NOT NULL,
    first_event BIGINT NOT NULL,
    end_event BIGINT NOT NULL
);
CREATE TABLE marks (
    fingerprint BYTEA PRIMARY KEY,
    held_subject TEXT,
    hold_reason TEXT,
    erased_owner BYTEA,
    owner_changed_at BIGINT
);
CREATE INDEX marks_that_hold ON marks (held_subject) WHERE hold_reason IS NOT NULL;
CREATE TABLE quotas (fingerprint BYTEA PRIMARY KEY, ends_at BIGINT NOT NULL, used BIGINT NOT NULL);
CREATE TABLE spent (fingerprint BYTEA PRIMARY KEY, forget_at BIGINT NOT NULL);
CREATE TABLE barred (publisher TEXT PRIMARY KEY);

-- The preimage of each log leaf. Erasure deletes the row, but not the leaf.
CREATE TABLE events (
    position BIGINT PRIMARY KEY,
    subject TEXT NOT NULL,
    owner TEXT NOT NULL,
    publisher TEXT NOT NULL,
    salt TEXT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX events_by_subject ON events (subject, position);
CREATE INDEX events_by_owner ON events (owner, position) WHERE owner <> '';
CREATE INDEX events_by_publisher ON events (publisher, position) WHERE publisher <> owner;
