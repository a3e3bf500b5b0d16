"""`evaluate` and `verify`: from a model and a data set to stored records, and back."""
