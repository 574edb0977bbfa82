"""The local catalogue: its entries, their sources, and the signed documents that are served."""
