-- When a proof's URL first returned 403 or an HTML page, with no successful check since.
ALTER TABLE rechecks ADD COLUMN missing_since DOUBLE PRECISION;
