"""Scores that can be compared across games: normalising them, and their aggregates."""
