"""The routes of the HTTP API, and the checks that stand before them."""
