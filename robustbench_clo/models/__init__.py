"""MoveScheduler what the user has into a classifier: a module from RGB images in [0, 1] to logits."""
