"""Bringing MLflow up to date. The only code that imports it."""
