"""Operator commands. They open the index's database directly, and need the server's dependencies."""
