"""Search over stored entries. HTTP workers must not import the modules that load NumPy or tantivy."""
