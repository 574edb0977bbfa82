"""Wire formats, parsing and signature verification. No network, disk or clock access."""
