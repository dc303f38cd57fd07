"""Reads the geometry of PyTorch modules, sharded or not, from the live objects."""
