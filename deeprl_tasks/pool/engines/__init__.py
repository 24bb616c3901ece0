"""What steps the tasks inside a worker: the loop over any tasks, or a family's own engine."""
