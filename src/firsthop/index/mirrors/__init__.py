"""Mirrors of other MCP registries, whose servers become this index's own entries."""
