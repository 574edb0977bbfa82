"""`find_agents`: searches the configured indexes, and verifies the matches concurrently."""
