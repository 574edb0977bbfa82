"""Listings: bindings that their publishers offer to the catalogue."""
