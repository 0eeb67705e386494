"""Datasets that are downloaded by name."""
