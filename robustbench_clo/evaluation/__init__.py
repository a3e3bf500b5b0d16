"""`evaluate` attacks a model and stores the records, and `verify` checks stored records against the model."""
