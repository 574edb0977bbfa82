-- The targets that were revoked or suspended when their subject was erased, under keyed hashes.
CREATE TABLE erased_withdrawals (
    subject_fingerprint BYTEA NOT NULL,
    target_fingerprint BYTEA NOT NULL,
    binding_id TEXT NOT NULL,
    status TEXT NOT NULL,
    by_operator INTEGER NOT NULL,  -- 1 if it ends with the operator's suspension of the subject
    PRIMARY KEY (subject_fingerprint, target_fingerprint)
);
