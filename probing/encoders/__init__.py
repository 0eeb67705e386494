"""Every source of vectors, and the sites in it."""
