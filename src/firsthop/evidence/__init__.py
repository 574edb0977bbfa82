"""Evidence providers, which verify that a key controls a subject. The index and resolver share them."""
