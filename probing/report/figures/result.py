"""A probe's figures: its answer, and each result's curves, leading dimensions and checks."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probing.report.figures.layout import Block, Panel, compose
from probing.report.figures.plots import (
    draw_curve,
    draw_estimates,
    draw_line,
    score_axes,
    step_axes,
)
from probing.report.figures.style import (
    GREY,
    colour,
    line_style,
    marker,
    result_title,
)
from probing.report.rows import linear_curves
from probing.schema.curves import RUNNING_MAXIMA, Score
from probing.schema.results import Result, Stability
from probing.stats.aggregates import group_by, leading, most_steps
from probing.stats.replicates import estimate
from probing.wording import shorten

_MOST_NAMED_DIMENSIONS = 60
_MOST_LAYER_TICKS = 12
_BASELINES = {"dense": "A dense linear probe", "text": "The spelling alone, with no model"}


def result_figures(result: Result) -> Iterator[tuple[str, Figure]]:
    """Each with the name of its file."""
    page = partial(compose, result_title(result))

    def by_score(panel: Callable[[Result, Score, Axes], None]) -> list[Panel]:
        return [partial(panel, result, score) for score in result.curves.headlines]

    bands = "Bands: 95% intervals" * bool(result.intervals)
    yield "curves", page(Block(by_score(_curve), 3, 1.9, cut=False, note=bands))
    if result.controls:
        selective = any(control.selectivity for control in result.controls.values())
        yield "controls", page(Block(by_score(_controls) + [partial(_selectivity, result)] * selective, 4))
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
    first, bands = (
        results[0],
        "Scores are on held-out examples. " + "Bands are 95% intervals." * bool(results[0].intervals),
    )
    title = (
        f"{shorten(first.dataset)}{' (model-labelled)' * first.model_labelled}, {shorten(first.model_name)}"
    )
    return compose(title, Block(panels, 2, 1.35 if panels[2:] else 1.7, note=bands))


def _against_baselines(result: Result, score: Score, axes: Axes) -> None:
    draw_curve(axes, result, score, **line_style(0, "Selected dimensions"))
    for index, (name, label) in enumerate(_BASELINES.items(), 1):
        if baseline := result.baselines.get(name):
            axes.axhline(
                baseline.scores[RUNNING_MAXIMA.get(score.name, score.name)], **line_style(index, label)
            )
    if score.chance is not None:
        axes.axhline(score.chance, color=GREY, lw=0.6)
    step_axes(axes, len(result.dimensions), score.label)
    axes.set_title(f"{shorten(result.attribute, 24)}, {shorten(result.place, 24)}")


def _places(result: Result, axes: Axes) -> None:
    """A dot's area is what its dimension adds to the leading score."""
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
    for index, name in enumerate(_BASELINES, 1):
        if scores := {
            each.layer: each.baselines[name].scores[lead.name] for each in layers if name in each.baselines
        }:
            axes.plot(list(scores), list(scores.values()), **line_style(index))
    for index, name in enumerate(layers[0].controls, 1 + len(_BASELINES)):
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
