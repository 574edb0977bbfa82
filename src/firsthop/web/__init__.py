"""The HTTP server: request routing, API routes, HTML pages and process supervision."""
