"""Labelled images from names, paths, tensors and Datasets, read as a stream."""
