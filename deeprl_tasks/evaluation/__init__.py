"""Scoring a policy, without disturbing the training that goes on around it."""
