"""Learns an engine's layout by running its own `load_weights` on tensors that have no memory."""
