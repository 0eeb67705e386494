"""Where each word sits in a scatter's picture, so that a report can name it on hover."""

from typing import Literal

from probing.results import Record


class HoverWord(Record):
    x: float
    y: float
    """Pixels from the picture's top left corner."""
    form: str
    value: str


class HoverMap(Record):
    """The file `NAME.json` beside the scatter `NAME.png`."""

    format_version: Literal[1] = 1
    width: int
    height: int
    dimensions: list[int]
    words: list[HoverWord]


def scatter_names(plot_pairs: list[tuple[int, int]]) -> list[str]:
    """The stems of a result's scatter files: its two best dimensions, then each pair asked for."""
    return ["scatter", *(f"scatter_{first}_{second}" for first, second in plot_pairs)]
