"""BIO tags and their relatives: IO, IOB1, BIOES and BILOU."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

OUTSIDE = "O"
_TAG = re.compile(r"([BIESLUM])-(.+)", re.IGNORECASE)


def are_tags(labels: Iterable[str]) -> bool:
    """A few slips do not hide the scheme."""
    counts = Counter(filter(None, labels))
    tags = {label: found[1].upper() for label in counts if (found := _TAG.fullmatch(label))}
    inside = sum(counts[label] for label in tags)
    others = counts.total() - inside - counts[OUTSIDE] - counts[OUTSIDE.lower()]
    return bool({"B", "I"} & set(tags.values()) or (tags and counts[OUTSIDE])) and 10 * others < inside


def entity_type(tag: str) -> str:
    """Nothing for a word outside every entity."""
    found = _TAG.fullmatch(tag)
    return found[2] if found else "" if tag.upper() == OUTSIDE else tag


def entities_in(tags: Sequence[str], types: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Each entity's first word, and the word after its last."""
    start = 0
    for at in range(1, len(tags) + 1):
        goes_on = (
            at < len(tags)
            and types[at] == types[start]
            and tags[at][:2].upper() not in ("B-", "S-", "U-")
            and tags[at - 1][:2].upper() not in ("E-", "L-", "S-", "U-")
        )
        if not goes_on:
            if types[start] not in ("", OUTSIDE):
                yield start, at
            start = at
