"""Gymnasium's and Stable-Baselines3's vector envs, under their own names and rules."""
