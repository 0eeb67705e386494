"""What figures are made of: a line with its interval, named rows, and a matrix of coloured cells."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from probing.report.figures.style import colour
from probing.schema.cards import Spread
from probing.schema.curves import Score
from probing.schema.results import Control, Ranking, Result
from probing.stats.replicates import Estimate
from probing.wording import shorten

_MOST_DOTS = 5
_MOST_VECTOR_CELLS = 2000


def draw_line(
    axes: Axes, scores: Sequence[float], bounds: Any = None, places: Sequence[float] = (), **style: Any
) -> None:
    """By default against the steps, from 1. `bounds` are the lows and the highs of an interval."""
    places = places or range(1, len(scores) + 1)
    style.setdefault("marker", "o" * (len(scores) <= _MOST_DOTS))
    (line,) = axes.plot(places, scores, **style)
    if bounds is not None and len(places) > 1:
        axes.fill_between(places, *bounds, color=line.get_color(), alpha=0.14, lw=0)
    elif bounds is not None:
        axes.vlines(places, *bounds, color=line.get_color(), lw=0.8)


def draw_curve(axes: Axes, scored: Result | Control | Ranking, score: Score, **style: Any) -> None:
    ends = scored.intervals and (scored.intervals.low, scored.intervals.high)
    bounds = [getattr(end, score.name) for end in ends] if ends else None
    draw_line(axes, getattr(scored.curves, score.name), bounds, **style)


def draw_estimates(axes: Axes, estimates: Mapping[Any, Estimate], **style: Any) -> None:
    """By place: a layer, a step of training, or a number of dimensions."""
    places = sorted(estimates)
    mean, *bounds = np.array(
        [[each.mean, each.low, each.high] for each in map(estimates.__getitem__, places)], float
    ).T
    draw_line(axes, mean, bounds, places, **style)


def score_axes(axes: Axes, across: str, score: str) -> None:
    """A score against something that is counted."""
    axes.set(xlabel=across, ylabel=score)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], min_n_ticks=3))
    axes.grid(axis="y", visible=True)


def step_axes(axes: Axes, steps: int, score: str) -> None:
    score_axes(axes, "Dimensions", score)
    axes.set_xlim(0, steps + max(0.5, steps / 50))


def name_rows(axes: Axes, names: Sequence[str]) -> None:
    """The first is at the top."""
    axes.set_yticks(range(len(names)), [shorten(name, 24) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)


def draw_spreads(axes: Axes, spreads: Mapping[str, Spread]) -> None:
    """A row for each value, with the median, the middle 50% and the middle 90%."""
    for row, spread in enumerate(spreads.values()):
        lowest, low, median, high, highest = spread.percentiles
        axes.hlines([row, row], [lowest, low], [highest, high], color=colour(0), linewidth=[1, 5])
        axes.plot(median, row, "o", color="white", markeredgecolor=colour(0), markersize=4)
    name_rows(axes, list(spreads))
    axes.xaxis.set_major_locator(MaxNLocator(3))


def draw_matrix(
    axes: Axes,
    cells: NDArray[np.float64],
    rows: Sequence[str],
    columns: Sequence[str],
    *,
    scale: tuple[float, float],
    label: str,
    text: Callable[[int, int], str] | None = None,
    rotation: int = 0,
) -> None:
    """A scale from below zero has a colour for each sign. `text` gives what to write at a row and a column."""
    (low, high), (down, across) = scale, (np.arange(count + 1) - 0.5 for count in cells.shape)
    mesh = axes.pcolormesh(across, down, cells, cmap="RdBu_r" if low < 0 else "cividis", vmin=low, vmax=high)
    mesh.set_rasterized(cells.size > _MOST_VECTOR_CELLS)
    name_rows(axes, rows)
    axes.tick_params(axis="x", rotation=rotation)
    axes.set_xticks(range(len(columns)), columns, ha="right" if 0 < rotation < 90 else "center")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_gid("matrix")
    axes.figure.colorbar(mesh, ax=axes, label=label, extend="min" if (cells < low).any() else "neither")
    for (row, column), cell in np.ndenumerate(cells) if text else ():
        if text and not np.isnan(cell) and (written := text(row, column).replace("-", "−")):
            is_dark = abs(cell) > 0.6 * high if low < 0 else cell <= (low + high) / 2
            axes.text(
                column,
                row,
                written,
                ha="center",
                va="center",
                size=6.5,
                color="white" if is_dark else "black",
            )
