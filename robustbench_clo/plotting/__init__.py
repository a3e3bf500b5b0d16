"""Figures and pictures of attacked images."""
