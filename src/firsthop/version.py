"""The version of both distributions. Their builds read it from this file."""

__version__ = "0.2.0"
