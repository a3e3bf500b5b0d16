"""Runs a module fast: in batches, on a GPU and on several workers."""
