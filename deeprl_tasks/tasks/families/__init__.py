"""The built-in families of tasks. The registry finds each module or package here by its ``FAMILY``."""
