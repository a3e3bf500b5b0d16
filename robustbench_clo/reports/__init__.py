"""Leaderboards: from stored records to ranked rows, and from those to tables, figures and a page."""
