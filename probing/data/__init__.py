"""Finding and reading labelled text, its splits, and what in it can be probed."""
