"""Reading CoNLL-U."""
