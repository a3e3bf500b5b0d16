"""Cuts images into slices, ranks the slices, and certifies a majority vote among them."""
