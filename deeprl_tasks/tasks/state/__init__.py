"""How each kind of env and wrapper is saved, and how a snapshot tells one task from another."""
