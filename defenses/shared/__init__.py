"""Parts that several defenses use. None of them is a plugin."""
