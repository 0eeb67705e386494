"""Bringing jobs to workers, and keeping the queue and MLflow in step with the job table."""
