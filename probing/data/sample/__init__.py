"""`sample`: a small English corpus, generated from the word lists here."""
