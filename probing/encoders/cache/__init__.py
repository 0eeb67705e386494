"""The vector cache."""
