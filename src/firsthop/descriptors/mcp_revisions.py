"""The MCP protocol revisions that the reader and the server implement."""

STATELESS_REVISION = "2026-07-28"
"""It has no handshake: each request carries the client's metadata."""
HANDSHAKE_REVISIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
"""Newest first."""
META_PREFIX = "io.modelcontextprotocol/"
