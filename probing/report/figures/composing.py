"""Figures of many panels, at the size of a printed page. Unlike a result's, they are few enough to be measured."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from probing.report.figures.fonts import supply_fonts
from probing.report.figures.style import GREY, LOWEST_NMI, house_style, save, text_width

_PAGE_INCHES, _DPI = 6.3, 200
_SMALL: dict[Any, Any] = {
    **{"font.size": 8, "axes.titlesize": 8, "axes.titlelocation": "left", "legend.fontsize": 7.5},
    **{"xtick.labelsize": 7, "ytick.labelsize": 7, "lines.linewidth": 1.1, "lines.markersize": 3},
}

Panel = Callable[[Axes], None]


@dataclass(frozen=True)
class Block:
    """A grid of panels with one legend under it."""

    panels: list[Panel]
    columns: int = 2
    height: float = 1.75
    """Of a row, in inches."""
    shared: bool = False
    """Whether the panels have one scale, and so one label for each axis."""

    @property
    def is_grid(self) -> bool:
        """Whether it reads as one picture, repeated."""
        return self.shared and len(self.panels) > 2

    @property
    def rows(self) -> int:
        return math.ceil(len(self.panels) / self.columns)


@house_style()
def compose(blocks: Iterable[Block], folder: Path, name: str, *, narrow: bool = False) -> None:
    """One block under another. A lone panel is as wide as a column."""
    blocks = [block for block in blocks if block.panels]
    count = sum(len(block.panels) for block in blocks)
    narrow |= count == 1 and blocks[0].height <= 2
    heights = [block.rows * block.height + 0.45 for block in blocks]
    lettered = sum(len(block.panels) for block in blocks if not block.is_grid)
    letters = iter(ascii_lowercase if lettered > 1 else "")
    with rc_context(_SMALL):
        figure = Figure((_PAGE_INCHES / (1 + narrow), sum(heights)), _DPI, layout="constrained")
        parts = figure.subfigures(len(blocks), squeeze=False, height_ratios=heights)[:, 0]
        for part, block in zip(parts, blocks, strict=True):
            _add_legend(part, _draw_block(part, block, letters), figure.get_figwidth())
        # Laid out once, not for each format.
        supply_fonts(figure)
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
        save(figure, folder, name, pdf=True, dpi=_DPI)


def _draw_block(part: SubFigure, block: Block, letters: Iterator[str]) -> list[Axes]:
    count, columns = len(block.panels), min(block.columns, len(block.panels))
    places = list(part.subplots(block.rows, columns, squeeze=False, sharey=block.shared).flat)
    grid, spare = places[:count], places[count:]
    for index, (axes, panel) in enumerate(zip(grid, block.panels, strict=True)):
        panel(axes)
        if not block.is_grid and (letter := next(letters, None)):
            axes.set_title(f"({letter}) {axes.get_title('left')}")
        if block.shared:
            axes.yaxis.label.set_visible(index % columns == 0 and not block.is_grid)
            last_in_column = index + columns >= count
            axes.xaxis.label.set_visible(last_in_column)
            axes.tick_params(labelbottom=last_in_column)
    for axes in spare:
        axes.remove()
    for axes in grid:
        _cut(axes)
    if block.is_grid:
        part.supylabel(grid[0].get_ylabel(), size=8)
    return grid


def _add_legend(part: SubFigure, grid: list[Axes], inches: float) -> None:
    keys = {label: key for axes in grid for key, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if keys:
        across = max(1, int(inches / (0.72 * text_width(list(keys)) + 0.4)))
        part.legend(keys.values(), keys, loc="outside lower center", ncols=across, columnspacing=1.2)


def _cut(axes: Axes) -> None:
    """One overconfident probe far below zero would flatten the rest."""
    if "NMI" in axes.get_ylabel() and axes.dataLim.ymin < LOWEST_NMI:
        axes.set_ylim(LOWEST_NMI, min(max(axes.get_ylim()[1], 0.1), 1.05))
        axes.text(0.02, 0.02, f"Cut at −{-LOWEST_NMI:g}", transform=axes.transAxes, size=6.5, color=GREY)
