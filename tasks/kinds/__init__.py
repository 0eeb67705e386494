"""The kinds of job. Each says what it reads, how it runs and how it is logged."""
