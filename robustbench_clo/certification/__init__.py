"""`certify`, which proves how much accuracy a model keeps, and `export`, which lets it run without this package."""
