"""A probe's figures: its answer, each result's curves and checks, and several results side by side."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path, PurePath
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from probing.errors import DimprobeError
from probing.report.figures.drawing import (
    COLUMN,
    GREY,
    PAGE,
    Block,
    Panel,
    colour,
    compose,
    dimension_label,
    draw_curve,
    draw_estimates,
    draw_line,
    draw_matrix,
    line_style,
    marker,
    result_title,
    save_as,
    score_axes,
    step_axes,
)
from probing.report.rows import linear_curves
from probing.schema.curves import RUNNING_MAXIMA, Score
from probing.schema.results import Result, Stability, Trends
from probing.stats.aggregates import estimate, group_by, leading, mean_at, most_steps
from probing.stats.intervals import Floats
from probing.stats.quantiles import quantile_edges
from probing.wording import SURFACES, shorten

_MOST_POINTS, _MOST_BINS, _LEAST_PER_BIN = 1500, 12, 15
# A tail is heavy if the whole range is this many times the middle 80%.
_HEAVY = 8


def number_figures(result: Result, trends: Trends) -> Iterator[tuple[str, Figure]]:
    """The figures that only a numeric label has, each with the name of its file."""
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
    """Make an axis logarithmic if a heavy tail would squeeze most examples into one corner."""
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


_MOST_NAMED_DIMENSIONS = 60
_MOST_LAYER_TICKS = 12


def result_figures(result: Result) -> Iterator[tuple[str, Figure]]:
    """A result's own figures, each with the name of its file."""
    page = partial(compose, result_title(result))

    def by_score(panel: Callable[[Result, Score, Axes], None]) -> list[Panel]:
        return [partial(panel, result, score) for score in result.curves.headlines]

    bands = "Bands: 95% intervals" if result.intervals else ""
    yield "curves", page(Block(by_score(_curve), 3, 1.9, cut=False, note=bands))
    if result.controls:
        selective = any(control.selectivity for control in result.controls.values())
        panels = by_score(_controls)
        if selective:
            panels.append(partial(_selectivity, result))
        yield "controls", page(Block(panels, 4))
    if result.rankings:
        yield "rankings", page(Block(by_score(_rankings), 3, 2.1))
    if result.stability:
        yield "stability", page(Block([partial(_stability, result, result.stability)]))


def answer_figure(results: Sequence[Result]) -> Figure:
    """A row for each attribute: the curve of its best search with its baselines, and where in the model that is."""
    panels: list[Panel] = []
    for group in group_by(results, lambda result: result.attribute).values():
        best = leading(group)
        lead, *others = best.headlines
        panels.append(partial(_against_baselines, best, lead))
        if best.layer_widths or group[1:]:
            panels.append(partial(_places, best) if best.layer_widths else partial(_by_layer, group))
        else:
            panels.append(partial(_against_baselines, best, [*others, lead][0]))
    first = results[0]
    bands = "Scores are on held-out examples. " + ("Bands are 95% intervals." if results[0].intervals else "")
    mark = " (model-labelled)" if first.model_labelled else ""
    title = f"{shorten(first.dataset)}{mark}, {shorten(first.model_name)}"
    return compose(title, Block(panels, 2, 1.35 if panels[2:] else 1.7, note=bands))


def _baselines(result: Result) -> dict[str, str]:
    return {"dense": "A dense linear probe", "text": f"No model: {SURFACES[result.medium]}"}


def _against_baselines(result: Result, score: Score, axes: Axes) -> None:
    draw_curve(axes, result, score, **line_style(0, "Selected dimensions"))
    for index, (name, label) in enumerate(_baselines(result).items(), 1):
        if baseline := result.baselines.get(name):
            axes.axhline(
                baseline.scores[RUNNING_MAXIMA.get(score.name, score.name)], **line_style(index, label)
            )
    if score.chance is not None:
        axes.axhline(score.chance, color=GREY, lw=0.6)
    step_axes(axes, len(result.dimensions), score.label)
    axes.set_title(f"{shorten(result.attribute, 24)}, {shorten(result.place, 24)}")


def _places(result: Result, axes: Axes) -> None:
    """The layer of each selected dimension. A dot's area is what that dimension adds to the leading score."""
    searched, lead = list(result.widths), result.curves.lead
    gains = np.diff(getattr(result.curves, lead.name), prepend=0).clip(0)
    areas = 5 + 70 * gains / (gains.max() or 1)
    axes.scatter(range(1, len(gains) + 1), result.dimension_layers, areas, color=colour(0), lw=0)
    step_axes(axes, len(gains), "Layer")
    axes.set_yticks(searched[:: math.ceil(len(searched) / _MOST_LAYER_TICKS)])
    axes.set(title="Where each lies; a larger dot adds more", ylim=(searched[0] - 0.6, searched[-1] + 0.6))
    axes.set_xlabel("Dimension, in the order selected")


def _by_layer(layers: Sequence[Result], axes: Axes) -> None:
    lead = layers[0].curves.lead
    last = {each.layer: estimate(each.curves, each.intervals, lead.name) for each in layers}
    draw_estimates(axes, last, **line_style(0), marker="o")
    for index, name in enumerate(_baselines(layers[0]), 1):
        if scores := {
            each.layer: each.baselines[name].scores[lead.name] for each in layers if name in each.baselines
        }:
            axes.plot(list(scores), list(scores.values()), **line_style(index))
    for index, name in enumerate(layers[0].controls, 1 + len(_baselines(layers[0]))):
        controls = {each.layer: each.controls[name] for each in layers}
        scored = {layer: estimate(each.curves, each.intervals, lead.name) for layer, each in controls.items()}
        draw_estimates(axes, scored, **line_style(index, f"Control: {name.replace('_', ' ')}"))
    score_axes(axes, "Layer", lead.label)
    axes.set_title(f"Each layer, with {most_steps(layers)} dimensions")


def _curve(result: Result, score: Score, axes: Axes) -> None:
    draw_curve(axes, result, score, **line_style(0, "At this step"))
    if score.best:
        maxima = ", ".join(each.best.label for each in result.curves.headlines if each.best)
        draw_curve(axes, result, score.best, **line_style(1, f"Best so far ({maxima})"))
    if score.reference:
        axes.axhline(getattr(result, score.reference.name), color=GREY, ls=":", label=score.reference.label)
    step_axes(axes, len(result.dimensions), score.label)


def _controls(result: Result, score: Score, axes: Axes) -> None:
    draw_curve(axes, result, score, **line_style(0, "the result"))
    for index, (name, control) in enumerate(result.controls.items(), 1):
        draw_curve(axes, control, score, **line_style(index, name.replace("_", " ")))
    step_axes(axes, len(result.dimensions), score.label)


def _selectivity(result: Result, axes: Axes) -> None:
    for index, control in enumerate(result.controls.values(), 1):
        draw_line(axes, control.selectivity, **line_style(index))
    axes.axhline(0, color=GREY, lw=0.6)
    step_axes(axes, len(result.dimensions), "Selectivity")


def _rankings(result: Result, score: Score, axes: Axes) -> None:
    for index, (name, ranking) in enumerate(result.rankings.items()):
        draw_curve(axes, ranking, score, color=colour(index), marker="")
        dots: dict[str, Any] = {"color": colour(index), "marker": marker(index), "ms": 4}
        if linear := linear_curves(ranking).get(score):
            axes.plot(ranking.linear_steps, linear, ls=":", **dots)
        axes.plot([], [], label=name, **dots)
    axes.plot([], [], color=GREY, label=f"{result.estimator} probe")
    axes.plot([], [], color=GREY, ls=":", label="linear probe")
    step_axes(axes, max(len(each.dimensions) for each in result.rankings.values()), score.label)


def _stability(result: Result, stability: Stability, axes: Axes) -> None:
    steps = range(1, len(result.dimensions) + 1)
    axes.bar(steps, stability.frequency, color=colour(0))
    score_axes(axes, "Step of selection", f"Share of {stability.resamples} resamples")
    axes.set(ylim=(0, 1), xlim=(0, len(steps) + 1))
    if len(steps) <= _MOST_NAMED_DIMENSIONS:
        axes.set_xticks(steps, [shorten(name, 24) for name in result.dimension_names])
        axes.tick_params(axis="x", rotation=90)
        axes.set_xlabel("Dimension, in the order selected")


_PRINT_DPI = 300
_DIFFERENCES: tuple[Callable[[Result], str], ...] = (
    lambda result: f"revision {result.model_revision[:7]}",
    lambda result: f"{result.pooling} pooling",
    lambda result: f"split by {result.split_by}",
    lambda result: f"{result.train_share:.0%} of train",
    lambda result: f"seed {result.seed}",
)


def comparison_figure(results: Sequence[Result]) -> Figure:
    """The leading score against the number of dimensions, a panel for each dataset and attribute."""
    if not results:
        raise DimprobeError("There are no results to draw. Give a probe that found some.")
    groups = group_by(results, lambda result: (result.dataset, result.attribute)).values()
    lines = [_line_names(group, results) for group in groups]
    names = list(dict.fromkeys(name for names in lines for name in names))

    def panel(group: list[Result], own_names: list[str], axes: Axes) -> None:
        first = group[0]
        for result, name in zip(group, own_names, strict=True):
            draw_curve(axes, result, first.curves.lead, **line_style(names.index(name), name))
        labels = ", model-labelled" if any(result.model_labelled for result in group) else ""
        axes.set_title(f"{shorten(first.attribute, 24)}{labels}\n{shorten(first.dataset, 24)}")
        step_axes(axes, most_steps(group), first.curves.lead.label)

    return _side_by_side("", [partial(panel, *each) for each in zip(groups, lines, strict=True)])


def draw_comparison(results: Sequence[Result], path: Path) -> None:
    save_as(comparison_figure(results), path, dpi=_PRINT_DPI)


def layer_map_figure(results: Sequence[Result]) -> Figure:
    """The leading score of each attribute at each layer. Dev scores mark an attribute's best."""
    first, row_of = results[0], attrgetter("attribute")
    labels = " (model-labelled)" if first.model_labelled else ""
    title = f"{shorten(first.dataset)}{labels}\n{shorten(first.model_name)}"
    steps, rows = most_steps(results), sorted(set(map(row_of, results)))
    layers = sorted({result.layer for result in results})
    cells = np.full((len(rows), len(layers)), np.nan)
    for (row, layer), group in group_by(results, lambda each: (row_of(each), each.layer)).items():
        cells[rows.index(row), layers.index(layer)] = mean_at(group, group[0].curves.lead.name, steps)
    scores = " or ".join(dict.fromkeys(result.curves.lead.label for result in results))
    chosen = {
        (rows.index(row), layers.index(leading(own).layer))
        for row, own in group_by(results, row_of).items()
        if len(own) == len({each.layer for each in own}) and all(each.on_dev is not None for each in own)
    }

    def panel(axes: Axes) -> None:
        draw_matrix(
            axes,
            cells,
            rows,
            list(map(str, layers)),
            scale=(0, max(0.1, float(np.nanmax(cells)))),
            label=f"Test {scores} at {steps}",
            text=lambda row, column: f"{cells[row, column]:z.2f}" + ("*" if (row, column) in chosen else ""),
        )
        axes.set_xlabel("Layer" + (".  * Best on dev" if chosen else ""))

    return compose(title, Block([panel], 1, max(0.9, 0.25 * len(rows)), 0.35 * len(layers)), width=COLUMN)


def _side_by_side(title: str, panels: list[Panel]) -> Figure:
    return compose(title, Block(panels, 3, 1.6, shared=True), width=PAGE if panels[1:] else COLUMN)


def _line_names(group: Sequence[Result], everything: Sequence[Result]) -> list[str]:
    """The model and the place, and whatever else sets a result apart from another with those."""

    def base(result: Result) -> str:
        return f"{shorten(PurePath(result.model_name).name)}, {shorten(result.place)}"

    estimators_differ = len({result.estimator for result in everything}) > 1
    seen: Counter[str] = Counter()
    names = []
    for result in group:
        parts = [base(result), result.estimator] if estimators_differ else [base(result)]
        twins = [each for each in group if (base(each), each.estimator) == (base(result), result.estimator)]
        parts += [say(result) for say in _DIFFERENCES if len(set(map(say, twins))) > 1]
        if len({tuple(each.values) for each in group}) > 1:
            parts.append(f"values {shorten(' '.join(result.values))}")
        name = ", ".join(parts)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}, run {seen[name]}")
    return names
