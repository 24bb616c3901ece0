"""Transports deliver requests to workers and bring back their replies: inline, by pipe, or through Ray."""
