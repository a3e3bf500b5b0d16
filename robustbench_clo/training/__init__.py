"""Training: from a data set and a curriculum to a model folder."""
