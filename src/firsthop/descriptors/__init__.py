"""Readers for other people's formats. Bytes in, a typed value or a Problem out: no I/O."""
