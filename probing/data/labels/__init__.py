"""From a word's annotation to attributes and values."""
