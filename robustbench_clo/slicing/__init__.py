"""Cuts images into slices, ranks them, and certifies their vote."""
