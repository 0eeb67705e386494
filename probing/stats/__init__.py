"""Metrics, and bootstrap, paired and overlap tests."""
