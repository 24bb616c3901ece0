"""Episode files: writing them, reading them, and what is drawn from them."""
