"""Client library: resolver, publisher, catalogue reader, search, audit and local state."""
