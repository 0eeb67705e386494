"""The environment, downloads, locks and atomic writes."""
