"""These tests have an environment of their own, since Meta-World pins an older MuJoCo. See the Makefile."""
