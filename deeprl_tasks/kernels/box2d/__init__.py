"""LunarLander and BipedalWalker. Box2D does the physics, and the kernels replace the Python around it."""
