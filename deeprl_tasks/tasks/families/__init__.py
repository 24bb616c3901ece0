"""The built-in families of tasks, one module or package each."""
