"""Reading labelled text that comes in columns: of texts, of spans, or of words."""
