"""Counting episodes, and writing them to files and videos. ``report`` reads those files."""
