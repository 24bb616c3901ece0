"""The pool: ParallelizedTask -> supervisor -> transport -> batch -> tasks."""
