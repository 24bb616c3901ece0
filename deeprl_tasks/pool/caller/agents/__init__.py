"""The caller's side of multi-agent tasks: it takes their packed states apart."""
