"""Tasks: the base class, the registry of names, and one module or package per family."""
