"""Word vectors from transformers, fastText and precomputed files, and the cache that keeps them."""
