"""The HTTP API: its factory, its routes, and the checks that stand before them."""
