"""The resolution plane: authorization, binding lifecycle and exact lookup."""
