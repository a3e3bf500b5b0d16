"""Turns a model of any format into a classifier: a module from RGB images in [0, 1] to logits."""
