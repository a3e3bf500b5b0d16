"""`train` turns a data set into a model folder, and `inspect` shows the measures that curricula sort by."""
