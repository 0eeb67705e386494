"""Scoring every candidate dimension: exactly, and quickly."""
