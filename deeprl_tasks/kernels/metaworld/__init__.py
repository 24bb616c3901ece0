"""The kernel for Meta-World: the step that its tasks share, around the reward code of each."""
