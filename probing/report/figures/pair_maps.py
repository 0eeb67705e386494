"""Every pair of datasets as a cell: the dimensions that they share, and how well those transfer."""

import re
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from probing.report.figures.layout import Block, Panel
from probing.report.figures.plots import draw_matrix
from probing.schema.curves import Score
from probing.stats.aggregates import group_by
from probing.stats.overlap import SIGNIFICANCE, Overlap
from probing.studies.summary import OverlapFamily, Transfer, mean_transfer
from probing.wording import shorten

_MOST_WRITTEN_CELLS = 12


def fullest(layers: Iterable[OverlapFamily]) -> OverlapFamily | None:
    """The layer with most overlap where the label is encoded. The p-values allow for the choice."""
    return max(
        layers, key=lambda family: sum(pair.shared for pair in family.pairs if pair.encoded), default=None
    )


def most_shared(families: Iterable[OverlapFamily]) -> float:
    return max((pair.shared for family in families for pair in family.pairs), default=0)


def draw_shared(pairs: Sequence[Overlap], title: str, most: float, axes: Axes) -> None:
    """The lower triangle. The scale reaches well past chance, so that chance never looks bright."""
    names = list(dict.fromkeys(name for pair in pairs for name in (pair.first, pair.second)))
    cells = np.full((len(names) - 1,) * 2, np.nan)
    texts: dict[tuple[int, ...], str] = {}
    for pair in pairs:
        column, row = sorted(map(names.index, (pair.first, pair.second)))
        cells[row - 1, column] = count = pair.shared
        texts[row - 1, column] = str(count) * (len(names) <= _MOST_WRITTEN_CELLS) + "*" * pair.significant
    chance = fmean(pair.expected for pair in pairs)
    top = max(most, *(2 * pair.chance_range[1] for pair in pairs if pair.chance_range), chance + 1)
    _draw_pairs(
        axes,
        cells,
        names[1:],
        names[:-1],
        scale=(chance, top),
        label="Dimensions shared",
        text=lambda *cell: texts[cell],
    )
    axes.set(title=title, xlabel=f"Chance: {chance:.1f}.  * Holm p < {SIGNIFICANCE}")


def block_of_maps(maps: list[Panel], datasets: int) -> Block:
    if datasets > _MOST_WRITTEN_CELLS:
        return Block(maps, columns=1, height=min(4.4, 0.5 + 0.13 * datasets))
    return Block(maps, height=0.7 + 0.13 * datasets)


def draw_transferred(
    datasets: list[str], transfers: list[Transfer], way: str, score: Score, where: str, axes: Axes
) -> None:
    cells = np.full((len(datasets) + 1, len(datasets)), np.nan)
    for (source, target), seeds in group_by(transfers, lambda each: (each.source, each.target)).items():
        row, column = datasets.index(source), datasets.index(target)
        for place, name in (((row, column), way), ((column, column), "own"), ((-1, column), "random")):
            if mean := mean_transfer(seeds, name, score.name if score.name in seeds[0].further else None):
                cells[place] = mean.mean

    def text(row: int, column: int) -> str:
        return re.sub(r"\b0\.", ".", f"{cells[row, column]:z.2f}") * (len(datasets) <= _MOST_WRITTEN_CELLS)

    _draw_pairs(axes, cells, [*datasets, "Random"], datasets, scale=(0, 1), label=score.label, text=text)
    axes.set(title=f"{way.title()}, {where}", xlabel="Target", ylabel="Source")


def _draw_pairs(
    axes: Axes, cells: NDArray[np.float64], rows: list[str], columns: list[str], **how: Any
) -> None:
    rows, columns = ([shorten(name, 14) for name in names] for names in (rows, columns))
    draw_matrix(axes, cells, rows, columns, rotation=45, **how)
