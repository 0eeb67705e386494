"""Several results on one pair of axes, with their intervals: across dimensions, or across layers."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from probing.errors import DimprobeError
from probing.report.figures.curves import cut_deep_negatives, draw_scores
from probing.report.figures.style import (
    colour,
    dashes,
    house_style,
    label_axes,
    marker,
    panels,
    save,
    save_as,
    shorten,
    step_axes,
)
from probing.schema.results import Control, Result
from probing.stats.aggregates import group_by, most_steps

_PRINT_DPI = 300
_PANELS_PER_ROW = 3
_DIFFERENCES: tuple[Callable[[Result], str], ...] = (
    lambda result: f"revision {result.model_revision[:7]}",
    lambda result: f"{result.pooling} pooling",
    lambda result: f"split by {result.split_by}",
    lambda result: f"{result.train_share:.0%} of train",
    lambda result: f"seed {result.seed}",
)


@house_style()
def comparison_figure(results: Sequence[Result]) -> Figure:
    """NMI against the number of dimensions, a panel for each treebank and attribute. For print: no title."""
    if not results:
        raise DimprobeError("There are no results to draw. Give a probe that found some.")
    groups = group_by(results, lambda result: (result.treebank, result.attribute))
    lines = [_line_names(group, results) for group in groups.values()]
    names = list(dict.fromkeys(name for names in lines for name in names))
    figure, grid = _grid("", len(groups), legend_entries=len(names), top=0.45)
    for axes, group, own_names in zip(grid, groups.values(), lines, strict=True):
        for result, name in zip(group, own_names, strict=True):
            index = names.index(name)
            draw_scores(axes, result, "nmi", color=colour(index), linestyle=dashes(index))
        labels = ", model-labelled" if any(result.model_labelled for result in group) else ""
        axes.set_title(f"{shorten(group[0].attribute, 24)}{labels}\n{shorten(group[0].treebank, 24)}")
        step_axes(axes, most_steps(group), "")
    _share_scale(grid, "NMI")
    keys = [Line2D([], [], color=colour(index), ls=dashes(index)) for index in range(len(names))]
    figure.legend(keys, names, loc="lower center")
    return figure


@house_style()
def draw_comparison(results: Sequence[Result], path: Path) -> None:
    save_as(comparison_figure(results), path, dpi=_PRINT_DPI)


@house_style()
def draw_by_layer(results: Sequence[Result], title: str, folder: Path, name: str) -> None:
    """One probe's NMI with all the selected dimensions, and its controls': a panel for each attribute."""
    groups = group_by(results, lambda result: result.attribute)
    controls = list(results[0].controls)
    figure, grid = _grid(title, len(groups), legend_entries=1 + len(controls) if controls else 0, top=0.8)
    for axes, (attribute, group) in zip(grid, groups.items(), strict=True):
        layers = [result.layer for result in group]
        _draw_last_scores(axes, layers, group, 0, "the result")
        for index, control in enumerate(controls, 1):
            scored = [result.controls[control] for result in group]
            _draw_last_scores(axes, layers, scored, index, control.replace("_", " "))
        axes.set_title(shorten(attribute, 24))
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
        axes.grid(axis="y")
        label_axes(axes, "Layer", "")
    _share_scale(grid, f"NMI at {most_steps(results)} dimensions")
    if controls:
        figure.legend(*grid[0].get_legend_handles_labels(), loc="lower center")
    save(figure, folder, name, pdf=True)


def _grid(title: str, count: int, *, legend_entries: int, top: float) -> tuple[Figure, list[Axes]]:
    """As wide as a page at three panels, and as a column at one."""
    size, bottom = (1.75 if count >= _PANELS_PER_ROW else 2.4, 1.7), 0.6 + 0.17 * legend_entries
    return panels(title, count, per_row=_PANELS_PER_ROW, size=size, top=top, bottom=bottom, gap=(0.45, 0.9))


def _share_scale(grid: list[Axes], label: str) -> None:
    bottoms, tops = zip(*(axes.get_ylim() for axes in grid), strict=True)
    for index, axes in enumerate(grid):
        axes.set(ylim=(min(bottoms), max(tops)), ylabel=label)
        cut_deep_negatives(axes)
        axes.yaxis.label.set_visible(index % _PANELS_PER_ROW == 0)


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


def _draw_last_scores(
    axes: Axes, layers: list[int], scored: Sequence[Result | Control], index: int, label: str
) -> None:
    scores = [each.curves.nmi[-1] for each in scored]
    axes.plot(layers, scores, color=colour(index), ls=dashes(index), marker=marker(index), ms=3, label=label)
    for layer, each in zip(layers, scored, strict=True):
        if each.intervals:
            low, high = each.intervals.low.nmi[-1], each.intervals.high.nmi[-1]
            axes.vlines(layer, low, high, color=colour(index), lw=1)
