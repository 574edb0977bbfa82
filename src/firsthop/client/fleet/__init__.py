"""Fleets: a manifest of bindings, the plan that makes an index match it, and its exports."""
