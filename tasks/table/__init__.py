"""The job table and its neighbours: the one source of truth about jobs."""
