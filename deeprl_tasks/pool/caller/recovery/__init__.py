"""What follows a task's failure, as ``on_failure`` says, and the record of requests that this needs."""
