"""Commands that resolve, search and verify."""
