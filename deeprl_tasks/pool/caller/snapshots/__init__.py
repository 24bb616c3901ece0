"""Snapshots of a whole pool: taking and loading them, their encoding, and their files."""
