"""Parts that several attacks use. None of them is a plugin."""
