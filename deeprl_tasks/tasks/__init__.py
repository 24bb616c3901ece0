"""Tasks: the base class, the registry of names, the families, and how a task is saved."""
