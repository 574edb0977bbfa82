"""Server-side services: registry, catalogue, federation, search, transparency log and scheduled jobs."""
