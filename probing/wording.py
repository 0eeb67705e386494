"""Cutting what is long down to what a message or a label can hold."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

SURFACES = {"text": "spelling and length", "pictures": "pixels", "sound": "mean spectra and length"}
"""What the baseline with no model sees of each medium."""

COMPARISONS = {1: "better than", -1: "worse than", 0: "not clearly different from"}
"""By the sign of a difference."""


def excerpt(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def visible(token: str) -> str:
    """The token, with a sign or an escape for any character that would show as nothing."""
    signs = {"\n": "↵", "\t": "⇥"}
    shown = "".join(each if each.isprintable() else signs.get(each, ascii(each)[1:-1]) for each in token)
    return re.sub(r"  +", lambda spaces: f"␣×{len(spaces[0])}", shown) if shown != " " else "␣"


def listing(names: Sequence[str], limit: int) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def in_ranges(numbers: Iterable[int]) -> str:
    """As in 1–4, 7, 8."""
    ordered = enumerate(sorted(numbers))
    runs = ([number for _, number in run] for _, run in groupby(ordered, lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def counted_as(count: int, noun: str) -> str:
    """As in "1 neuron" and "3,072 neurons"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def shorten(name: str, limit: int = 40) -> str:
    """Keep the end, where a path or a model's name says most."""
    return name if len(name) <= limit else "…" + name[1 - limit :]
