"""Runs a model fast: in batches, on a GPU and on several workers."""
