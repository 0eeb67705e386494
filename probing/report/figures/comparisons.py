"""Several results side by side: across dimensions, or across layers."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path, PurePath

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probing.errors import DimprobeError
from probing.report.figures.layout import COLUMN, PAGE, Block, Panel, compose
from probing.report.figures.plots import draw_curve, draw_matrix, step_axes
from probing.report.figures.style import line_style, save_as
from probing.schema.results import Result
from probing.stats.aggregates import group_by, leading, mean_at, most_steps
from probing.wording import shorten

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
        labels = ", model-labelled" * any(result.model_labelled for result in group)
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
            text=lambda row, column: f"{cells[row, column]:z.2f}" + "*" * ((row, column) in chosen),
        )
        axes.set_xlabel("Layer" + ".  * Best on dev" * bool(chosen))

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
        parts = [base(result), *[result.estimator] * estimators_differ]
        twins = [each for each in group if (base(each), each.estimator) == (base(result), result.estimator)]
        parts += [say(result) for say in _DIFFERENCES if len(set(map(say, twins))) > 1]
        if len({tuple(each.values) for each in group}) > 1:
            parts.append(f"values {shorten(' '.join(result.values))}")
        name = ", ".join(parts)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}, run {seen[name]}")
    return names
