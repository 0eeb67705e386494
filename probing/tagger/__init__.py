"""A morphological tagger for languages with few labels: a factor graph over a neural encoder."""
