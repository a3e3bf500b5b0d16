"""Values and helpers that every other package uses: errors, edits, threats, logits and files."""
