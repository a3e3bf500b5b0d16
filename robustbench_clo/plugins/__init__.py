"""Finds attacks and defenses by name or file, and gives them their options."""
