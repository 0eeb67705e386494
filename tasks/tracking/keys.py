"""MLflow keys made from users' text."""

import hashlib
import re

_LONGEST = 250


def key(*parts: str) -> str:
    """Join the parts with `/`. Different parts never give the same key.

    A character that MLflow refuses, or that has a meaning here, becomes its code point between colons.
    """
    escaped = (re.sub(r"[^\w -]", lambda found: f":{ord(found[0]):x}:", part) or "::" for part in parts)
    whole = "/".join(escaped)
    if len(whole) <= _LONGEST:
        return whole
    # No shorter key holds a dot.
    return f"{whole[: _LONGEST - 33].rstrip('/')}.{hashlib.sha256(whole.encode()).hexdigest()[:32]}"
