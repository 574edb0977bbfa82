"""Commands that publish and withdraw bindings, and manage publisher keys."""
