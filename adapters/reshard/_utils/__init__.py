"""Helpers that know nothing of weight transfer: argument checks, CUDA streams, deadlines, logging and process exit."""
