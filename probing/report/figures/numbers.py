"""The figures that only a numeric label has: predicted against true, and each leading dimension against the label."""

from collections.abc import Iterator
from functools import partial
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from probing.report.figures.layout import Block, compose
from probing.report.figures.style import GREY, colour, dimension_label, result_title
from probing.schema.plots import Trends
from probing.schema.results import Result
from probing.stats.bootstrap import Floats
from probing.stats.quantiles import quantile_edges
from probing.wording import shorten

_MOST_POINTS, _MOST_BINS, _LEAST_PER_BIN = 1500, 12, 15
# A tail is heavy if the whole range is this many times the middle 80%.
_HEAVY = 8


def number_figures(result: Result, trends: Trends) -> Iterator[tuple[str, Figure]]:
    """Each with the name of its file."""
    label, page = shorten(result.attribute), partial(compose, result_title(result))
    truths, numbers = np.array(trends.truths), np.array(trends.numbers)

    def predicted(axes: Axes) -> None:
        ends = [truths.min(), truths.max()]
        axes.plot(ends, ends, color=GREY, ls=":", label="Exactly right")
        _against_label(axes, truths, np.array(trends.predictions))
        _scale(axes, "y", truths)
        curves = result.curves
        scores = ", ".join(f"{each.label} {getattr(curves, each.name)[-1]:z.2f}" for each in curves.headlines)
        title = f"With {len(result.dimensions)} dimensions: {scores}".replace("-", "−")
        axes.set(title=title, xlabel=f"True {label}", ylabel="Predicted")

    def trend(name: str, activations: Floats, axes: Axes) -> None:
        _against_label(axes, numbers, activations)
        axes.set(title=dimension_label(name), xlabel=label, ylabel="Activation")
        axes.yaxis.set_major_locator(MaxNLocator(4))

    def note(count: int) -> str:
        return f"{'All' if count <= _MOST_POINTS else f'{_MOST_POINTS:,} of the'} {count:,} held-out {result.unit}s."

    yield "predicted", page(Block([predicted], height=3, cut=False, note=note(len(truths))), width=4.2)
    panels = [
        partial(trend, *pair)
        for pair in zip(result.dimension_names, np.array(trends.activations), strict=False)
    ]
    yield "trends", page(Block(panels, 3, 1.4, cut=False, note=note(len(numbers))))


def _against_label(axes: Axes, numbers: Floats, heights: Floats) -> None:
    shown = np.random.default_rng(0).permutation(len(numbers))[:_MOST_POINTS]
    axes.plot(numbers[shown], heights[shown], "o", color=colour(0), ms=2.5, mew=0, alpha=0.4, rasterized=True)
    edges = quantile_edges(numbers, int(np.clip(len(numbers) // _LEAST_PER_BIN, 2, _MOST_BINS)))
    bins = np.searchsorted(edges, numbers, side="right")
    means = (np.bincount(bins, each) / np.bincount(bins) for each in (numbers, heights))
    axes.plot(*means, color=colour(1), marker="o", ms=2.5, label="Mean in each bin of the label")
    _scale(axes, "x", numbers)


def _scale(axes: Axes, axis: Literal["x", "y"], numbers: Floats) -> None:
    """Logarithmic where a heavy tail would squeeze most examples into one corner."""
    low, high = np.quantile(numbers, [0.1, 0.9])
    if np.ptp(numbers) <= _HEAVY * (high - low) or low == high:
        axes.locator_params(axis, nbins=4)
        axes.ticklabel_format(axis=axis, useOffset=False)
        return
    if numbers.min() > 0:
        axes.set(**{f"{axis}scale": "log"})
    else:
        getattr(axes, f"set_{axis}scale")("symlog", linthresh=np.quantile(abs(numbers[numbers != 0]), 0.25))
    # The default labels of powers are mathtext, which the house style turns off.
    ticks = getattr(axes, f"{axis}axis")
    ticks.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
    ticks.get_major_locator().set_params(numticks=5)
