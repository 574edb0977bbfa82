-- Existing tokens keep full access. `source` is set only for the scope 'source'.
ALTER TABLE operator_tokens ADD COLUMN scope TEXT NOT NULL DEFAULT 'operator';
ALTER TABLE operator_tokens ADD COLUMN source TEXT;
