"""Gymnasium and every generation of Gym: their envs, ids, spaces and masks, and the task over any of them."""
