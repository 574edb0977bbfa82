"""The HTML pages: lookup, publishing, the catalogue and the operator console."""
