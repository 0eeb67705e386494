"""Showing an address safely."""

from urllib.parse import urlsplit


def without_password(url: str) -> str:
    """An address may hold credentials, and messages are stored and shown."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
