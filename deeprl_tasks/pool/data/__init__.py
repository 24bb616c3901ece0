"""The values that pass between a pool and its workers: their layout, checks and encoding."""
