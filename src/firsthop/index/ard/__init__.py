"""The catalogue as a registry of ARD (Agentic Resource Discovery) v0.91."""
