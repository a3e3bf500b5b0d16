"""Windowed recomputation: runs variants of an image only in a window around the pixels in which they differ."""
