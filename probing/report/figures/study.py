"""The paper's comparisons of models, attributes and languages."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure

from probing.report.figures.layout import Block, compose
from probing.report.figures.plots import draw_line, name_rows, step_axes
from probing.report.figures.style import GREY, colour, line_style
from probing.schema.curves import Score, with_maxima
from probing.stats.aggregates import group_by, mean_at, mean_curve, milestones, most_steps
from probing.studies.summary import StudyResult, same_values
from probing.wording import shorten

_THINNEST_BAR = 0.005


def titled(title: str, results: Sequence[StudyResult]) -> str:
    marks = ["model-labelled"] * any(result.model_labelled for result in results)
    marks += ["values differ"] * (not same_values(results))
    return f"{title} ({', '.join(marks)})" if marks else title


def mean_curves_figure(results: Sequence[StudyResult]) -> Figure:
    """Each score's mean against the number of dimensions, a line for each series."""

    def panel(score: Score, axes: Axes) -> None:
        for index, (label, group) in enumerate(_by_series(results).items()):
            draw_line(axes, mean_curve(group, score.name), **line_style(index, label))
        step_axes(axes, most_steps(results), score.label)
        if score.name not in ("accuracy", "lba"):
            axes.axhline(0, color=GREY, lw=0.5)

    panels = [partial(panel, score) for score in results[0].headlines]
    return compose(titled("Mean over datasets and attributes", results), Block(panels, 3, 1.9))


def bars_figure(results: Sequence[StudyResult], by: Callable[[StudyResult], str], title: str) -> Figure:
    """The leading score's mean per group, at 2, 10 and 50 dimensions. A panel per series, a row per group."""
    series, steps, score = _by_series(results), milestones(results), results[0].headlines[0]
    groups = group_by(results, by)
    order = sorted(groups, key=lambda group: -mean_at(groups[group], score.name, steps[-1]))

    def panel(index: int, label: str, axes: Axes) -> None:
        present = group_by(series[label], by)
        places = [order.index(group) for group in present]
        # Each bar lies over the one for more dimensions.
        for step, shade in reversed(list(zip(steps, _shades(colour(index)), strict=False))):
            scores = [mean_at(group, score.name, step) for group in present.values()]
            axes.barh(places, scores, height=0.75, color=shade)
        for step, shade in zip(steps, _shades("#333333"), strict=False):
            axes.fill([], [], color=shade, label=f"{step} dimension{'s' * (step > 1)}")
        for place, group in enumerate(order):
            last = mean_at(present[group], score.name, steps[-1]) if group in present else None
            if last is None or last < _THINNEST_BAR:
                axes.text(
                    0.02,
                    place,
                    "no result" if last is None else f"{last:z.2f}",
                    va="center",
                    color=GREY,
                    size=7,
                )
        name_rows(axes, order)
        axes.set(xlim=(0, 1), xlabel=score.label, title=shorten(label, 26 if len(series) > 2 else 42))
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0", "", "0.5", "", "1"])
        axes.grid(axis="x")

    panels = [partial(panel, *each) for each in enumerate(series)]
    return compose(titled(title, results), Block(panels, 4, 0.17 * len(order) + 0.1, 1.5, shared=True))


def raw_against_best_figure(results: Sequence[StudyResult]) -> Figure:
    """One series' leading score beside its running maximum, a panel per dataset: how much the maximum hides."""
    (label,), lead = _by_series(results), results[0].curves.lead

    def panel(dataset: str, group: list[StudyResult], axes: Axes) -> None:
        for index, score in enumerate(with_maxima([lead])):
            draw_line(axes, mean_curve(group, score.name), **line_style(index, score.label))
        step_axes(axes, most_steps(results), lead.label)
        axes.set_title(shorten(dataset, 22))

    panels = [partial(panel, *each) for each in group_by(results, lambda each: each.dataset_name).items()]
    block = Block(panels, 4 if len(panels) <= 16 else 6, 1 if len(panels) > 2 else 1.7, 1.25, shared=True)
    return compose(titled(f"{label}: mean over attributes", results), block)


def _by_series(results: Sequence[StudyResult]) -> dict[str, list[StudyResult]]:
    """A static model's only layer goes unnamed."""
    named = {}
    for series, group in group_by(results, lambda each: each.series).items():
        phrase, *others = {each.layer_phrase for each in group}
        named[series + (", chosen layers" if others else f", {phrase}" if group[0].layer else "")] = group
    return named


def _shades(full: str) -> list[str]:
    """From dark to light, which needs no colour vision."""
    ink = 1 - np.array(to_rgb(full))
    return [to_hex(1 - ink * strength) for strength in (1, 0.6, 0.3, 0.15)]
