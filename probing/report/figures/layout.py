"""A figure from grids of panels, under Matplotlib's constrained layout."""

import math
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_lowercase

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import FixedLocator

from probing.report.figures.style import DPI, GREY, NotebookFigure, house_style, text_width

# All lengths are in inches.
PAGE, COLUMN = 6.3, 3.15
_LINE = 0.15
# What a panel's title, ticks and labels add to its height and to its width, and what a colour bar does.
_AROUND, _COLOUR_BAR = 0.55, 0.7
_LOWEST_SCORE = -1.0

Panel = Callable[[Axes], object]


@dataclass(frozen=True)
class Block:
    """A grid of panels, with one legend under it for everything that has a label."""

    panels: Sequence[Panel]
    columns: int = 2
    height: float = 1.5
    """Of a panel, without its labels."""
    width: float = 0
    """The least that a panel needs. Panels widen to fill the figure."""
    shares: Sequence[float] | None = None
    """The columns' relative widths, where they differ. `width` is then their mean."""
    shared: bool = False
    """Whether panels with the same label take one vertical scale."""
    cut: bool = True
    """Whether to cut the scale at −1, since one overconfident curve at −20 would flatten the rest."""
    note: str = ""


@house_style()
def compose(title: str, *blocks: Block, width: float = PAGE, lettered: bool = False) -> Figure:
    """One block under another. The figure is wider than `width` only where its content needs that."""
    blocks = tuple(block for block in blocks if block.panels)
    figure = NotebookFigure(dpi=DPI, layout="constrained")
    stack = figure.add_gridspec(len(blocks), 1)
    parts = [figure.add_subfigure(stack[row]) for row in range(len(blocks))]
    grids = [_draw(block, part) for block, part in zip(blocks, parts, strict=True)]
    if lettered:
        # Three or more panels on one scale read as one picture, and get no letters.
        distinct = [
            axes
            for b, grid in zip(blocks, grids, strict=True)
            if not (b.shared and grid[2:])
            for axes in grid
        ]
        for letter, axes in zip(ascii_lowercase, distinct if len(distinct) > 1 else [], strict=False):
            axes.set_title(f"({letter}) {axes.get_title('left')}")
    width = max(width, text_width([title]) + _LINE, *map(_least_width, blocks, grids))
    heights = [
        _height(block, grid) + _add_legend(part, grid, block.note, width)
        for block, grid, part in zip(blocks, grids, parts, strict=True)
    ]
    stack.set_height_ratios(heights)
    if title:
        figure.suptitle(title, x=0.06 / width, ha="left", size="medium")
    figure.set_size_inches(width, sum(heights) + _LINE * len(title.splitlines()))
    return figure


def _draw(block: Block, part: SubFigure) -> list[Axes]:
    columns = min(block.columns, len(block.panels))
    cells = part.add_gridspec(math.ceil(len(block.panels) / columns), columns, width_ratios=block.shares)
    grid = [part.add_subplot(cells[place]) for place in range(len(block.panels))]
    for axes, panel in zip(grid, block.panels, strict=True):
        panel(axes)
    is_shared = block.shared and len({axes.get_ylabel() for axes in grid}) == 1
    if is_shared:
        _share_scale(grid, columns)
    for group in [grid] if is_shared else [[axes] for axes in grid]:
        if block.cut and min(axes.dataLim.ymin for axes in group) < _LOWEST_SCORE:
            _cut(group)
    return grid


def _share_scale(grid: list[Axes], columns: int) -> None:
    """Only the outer panels keep their labels."""
    limits = [axes.get_ylim() for axes in grid]
    scale = sorted((np.min(limits), np.max(limits)), reverse=bool(grid[0].yaxis_inverted()))
    labelled = (len(grid) - 1) // columns // 2 * columns  # The first panel of the middle row.
    for place, axes in enumerate(grid):
        axes.set(ylim=scale, ylabel=axes.get_ylabel() if place == labelled else "")
        axes.tick_params(labelleft=place % columns == 0)
        if place + columns < len(grid):
            axes.set_xlabel("")


def _cut(group: list[Axes]) -> None:
    for axes in group:
        axes.set_ylim(_LOWEST_SCORE, min(max(axes.get_ylim()[1], 0.1), 1.05))
        if (lowest := axes.dataLim.ymin) < _LOWEST_SCORE:
            note = f"Cut: falls to {lowest:.1f}".replace("-", "−")
            axes.text(0.02, 0.02, note, transform=axes.transAxes, size=6.5, color=GREY)


def _least_width(block: Block, grid: list[Axes]) -> float:
    if not block.width:
        return 0
    row = grid[: block.columns]
    names = sum(_named_ticks(axes.yaxis) for axes in (row[:1] if block.shared else row))
    return names + sum(
        block.width + (_COLOUR_BAR if axes.get_gid() == "matrix" else 0) + 2 * _LINE for axes in row
    )


def _height(block: Block, grid: list[Axes]) -> float:
    first = grid[0]
    slanted = _named_ticks(first.xaxis) if first.xaxis.get_tick_params().get("rotation") else 0
    further_lines = sum(text.count("\n") for text in (first.get_title("left"), first.get_xlabel()))
    return math.ceil(len(grid) / block.columns) * (block.height + _AROUND + slanted + _LINE * further_lines)


def _named_ticks(axis: Axis) -> float:
    """The length of the longest label, where the ticks have names and not numbers."""
    is_named = isinstance(axis.get_major_locator(), FixedLocator)
    return text_width([label.get_text() for label in axis.get_majorticklabels()]) if is_named else 0


def _add_legend(part: SubFigure, grid: list[Axes], note: str, width: float) -> float:
    """With the note as its title. Returns its height."""
    # Matplotlib's own search would pass over a value such as _Sing.
    drawn = (each for axes in grid for each in (*axes.lines, *axes.patches, *axes.collections))
    labelled = {str(each.get_label() or ""): each for each in drawn}
    keys = {label: each for label, each in labelled.items() if not re.match("$|_child|_nolegend", label)}
    lines = textwrap.wrap(note, int(width * 18))
    if not (keys or lines):
        return 0
    across = max(1, min(len(keys), int(width / (0.9 * text_width(list(keys)) + 0.45))))
    legend = part.legend(
        keys.values(),
        keys,
        loc="outside lower center",
        ncols=across,
        title="\n".join(lines),
        title_fontsize=7,
    )
    legend.get_title().set_color(GREY)
    return _LINE * (0.7 + math.ceil(len(keys) / across) + len(lines))
