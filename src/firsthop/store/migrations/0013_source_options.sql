-- How a source is read, as encrypted JSON: its credentials, and whether values are published.
ALTER TABLE catalogue_sources ADD COLUMN options TEXT NOT NULL DEFAULT '{}';
