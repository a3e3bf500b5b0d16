"""The stored format of results, and the scores that are computed from it."""
