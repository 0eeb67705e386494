"""Labels that were typed in more than one way."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from probing.data.tally import value_key

_MOST_LISTED = 5
_PUNCTUATION = ".,;:!?'\"’” "


def unify(attribute: str, labels: list[str], named: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Each label in its commonest spelling, with notes and warnings. Spellings that are both `named` stay apart."""
    counts = Counter(filter(None, labels))
    commonest_first = sorted(counts, key=lambda label: (-counts[label], label))
    apart = {value_key(alike[0]) for alike in _alike(dict.fromkeys(named), value_key)}
    merged = [alike for alike in _alike(commonest_first, value_key) if value_key(alike[0]) not in apart]
    spelling = {label: alike[0] for alike in merged for label in alike}
    remaining = (label for label in commonest_first if spelling.get(label, label) == label)
    doubtful = [
        alike
        for alike in _alike(remaining, _without_punctuation)
        if not {*alike} <= {*named} and value_key(alike[0]) not in apart
    ]

    def listed(sets: list[list[str]]) -> str:
        shown = (
            " and ".join(f"{label!r} ({counts[label]:,})" for label in alike) for alike in sets[:_MOST_LISTED]
        )
        return "; ".join(shown) + (f"; and {len(sets) - _MOST_LISTED:,} more" if sets[_MOST_LISTED:] else "")

    note = f"{attribute}: spellings read as one value: {listed(merged)}. Name each with --value to keep them apart."
    warning = (
        f"{attribute}: values that differ only in punctuation were kept apart: {listed(doubtful)}. If they are "
        "one value, correct the file."
    )
    unified = [spelling.get(label, label) for label in labels] if merged else labels
    return unified, [note] if merged else [], [warning] if doubtful else []


def _alike(labels: Iterable[str], key: Callable[[str], str]) -> list[list[str]]:
    by_key = defaultdict(list)
    for label in labels:
        by_key[key(label)].append(label)
    return [alike for shared, alike in by_key.items() if shared and len(alike) > 1]


def _without_punctuation(label: str) -> str:
    return re.sub(r"(?<=\w)[-_ ](?=\w)", " ", value_key(label).strip(_PUNCTUATION))
