"""Outbound connections: HTTP, DNS and SMTP, under one network policy."""
