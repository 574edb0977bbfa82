-- One row for each code that was mailed. The three BYTEA columns are keyed hashes: no address is kept.
CREATE TABLE mail_codes (
    code BYTEA PRIMARY KEY,
    claim BYTEA NOT NULL,
    mailbox BYTEA NOT NULL,
    sent_at DOUBLE PRECISION NOT NULL,
    expires_at DOUBLE PRECISION NOT NULL,
    tries_left BIGINT NOT NULL
);
CREATE INDEX mail_codes_by_claim ON mail_codes (claim);
CREATE INDEX mail_codes_by_mailbox ON mail_codes (mailbox, sent_at);
