"""The tagger's model."""
