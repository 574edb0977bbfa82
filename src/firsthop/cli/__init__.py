"""The command line edge: parse, call, present."""
