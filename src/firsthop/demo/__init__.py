"""The loopback environment and the script of `firsthop demo`."""
