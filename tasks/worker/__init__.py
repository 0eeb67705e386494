"""Running and resuming a job: in a worker, or in this process."""
