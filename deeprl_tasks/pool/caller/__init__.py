"""The caller's side: it schedules requests, delivers their results, recovers from failures and saves."""
