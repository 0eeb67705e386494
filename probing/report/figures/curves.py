"""One result's scores against the number of dimensions: alone, beside controls, and beside rivals."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from probing.report.figures.style import (
    GREY,
    LOWEST_NMI,
    METRIC_NAMES,
    colour,
    dashes,
    dimension_label,
    draw_curve,
    house_style,
    label_axes,
    marker,
    panels,
    result_title,
    save,
    shorten,
    step_axes,
    text_width,
)
from probing.schema.results import Control, Ranking, Result, Stability

_MOST_NAMED_DIMENSIONS = 60
_MOST_SPREADS = 12


@house_style()
def draw_result(result: Result, folder: Path) -> None:
    """The curves, and a figure for each check that the request asked for."""
    _draw_curves(result, folder)
    if result.extreme_words:
        _draw_spreads(result, folder)
    if result.controls:
        _draw_controls(result, folder)
    if result.rankings:
        _draw_rankings(result, folder)
    if result.stability:
        _draw_stability(result, result.stability, folder)


def _draw_curves(result: Result, folder: Path) -> None:
    figure, (information, accuracy) = panels(result_title(result), 2, top=0.8)
    for axes, raw, best in ((information, "nmi", "lbnmi"), (accuracy, "accuracy", "lba")):
        draw_scores(axes, result, raw, color=colour(0), label=METRIC_NAMES[raw])
        draw_scores(axes, result, best, color=colour(1), label=METRIC_NAMES[best], linestyle="--")
        step_axes(axes, len(result.dimensions), METRIC_NAMES[raw])
    accuracy.axhline(result.majority_accuracy, color=GREY, linestyle=":", label="Majority")
    for axes in (information, accuracy):
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0, columnspacing=1)
    if result.intervals:
        figure.text(0.98, 0.97, "Bands: 95% intervals", ha="right", va="top", color=GREY, fontsize=8)
    save(figure, folder, "curves")


def _draw_spreads(result: Result, folder: Path) -> None:
    """A panel for each leading dimension. Of many values, each shows those with the highest and lowest means."""
    leading, crowded = result.extreme_words, len(result.values) > _MOST_SPREADS
    margin = text_width([shorten(value, 24) for value in result.values]) + 0.25
    figure, grid = panels(
        result_title(result),
        len(leading),
        per_row=1 if crowded else len(leading),
        size=(4.5 if crowded else 1.25, 0.2 * min(len(result.values), _MOST_SPREADS) + 0.25),
        left=margin,
        right=0.6,
        top=0.8,
        bottom=0.65,
        gap=(0.5 if result.sae else 0.2, 0.65),
    )
    for index, (axes, name, dimension) in enumerate(zip(grid, result.names, leading, strict=False)):
        spreads = list(dimension.by_value.items())
        if len(spreads) > _MOST_SPREADS:
            spreads.sort(key=lambda pair: -pair[1].mean)
            del spreads[_MOST_SPREADS // 2 : -_MOST_SPREADS // 2]
        for row, (value, spread) in enumerate(spreads):
            ink, (lowest, low, median, high, highest) = colour(result.values.index(value)), spread.percentiles
            axes.hlines([row, row], [lowest, low], [highest, high], color=ink, linewidth=[1, 6])
            axes.plot(median, row, "o", color="white", markeredgecolor=ink, markersize=4)
            if result.sae:
                beside, firing = axes.get_yaxis_transform(), f"{spread.nonzero:.0%}"
                axes.text(1.03, row, firing, transform=beside, va="center", fontsize=7, color=GREY)
        labels = [shorten(value, 24) if crowded or not index else "" for value, _ in spreads]
        axes.set_yticks(range(len(spreads)), labels)
        axes.set(title=dimension_label(name), ylim=(len(spreads) - 0.4, -0.6))
        axes.xaxis.set_major_locator(MaxNLocator(3))
    note = "Test examples: the median, the middle 50% and the middle 90%."
    if result.sae:
        note += " Right: the share on which it fires."
    figure.text(0.12 / figure.get_figwidth(), 0.08 / figure.get_figheight(), note, color=GREY, fontsize=7.5)
    save(figure, folder, "dimensions")


def _draw_controls(result: Result, folder: Path) -> None:
    figure, (information, accuracy, selectivity) = panels(result_title(result), 3, size=(2.3, 2.2), top=0.85)
    for axes, metric in ((information, "nmi"), (accuracy, "accuracy")):
        draw_scores(axes, result, metric, color=colour(0), label="the result")
        step_axes(axes, len(result.dimensions), METRIC_NAMES[metric])
    for index, (name, control) in enumerate(result.controls.items(), 1):
        style = {"color": colour(index), "linestyle": dashes(index), "label": name.replace("_", " ")}
        draw_scores(information, control, "nmi", **style)
        draw_scores(accuracy, control, "accuracy", **style)
        draw_curve(selectivity, control.selectivity, **style)
    selectivity.axhline(0, color=GREY, linewidth=0.6)
    step_axes(selectivity, len(result.dimensions), "Selectivity")
    cut_deep_negatives(information)
    information.legend(loc="lower left", bbox_to_anchor=(0, 1.03), ncols=3, borderaxespad=0)
    save(figure, folder, "controls")


def _draw_rankings(result: Result, folder: Path) -> None:
    figure, (information, accuracy) = panels(result_title(result), 2, size=(2.9, 2.7), right=1.6)
    for axes, metric in ((information, "nmi"), (accuracy, "accuracy")):
        for index, (name, ranking) in enumerate(result.rankings.items()):
            draw_scores(axes, ranking, metric, color=colour(index))
            dots: dict[str, Any] = {"color": colour(index), "marker": marker(index), "markersize": 4}
            axes.plot(ranking.linear_steps, getattr(ranking, f"linear_{metric}"), linestyle=":", **dots)
            axes.plot([], [], label=name, **dots)
        step_axes(axes, max(len(each.dimensions) for each in result.rankings.values()), METRIC_NAMES[metric])
    accuracy.plot([], [], color=GREY, label=f"{result.estimator} probe")
    accuracy.plot([], [], color=GREY, linestyle=":", label="logistic regression")
    accuracy.legend(loc="upper left", bbox_to_anchor=(1.02, 1), borderaxespad=0)
    cut_deep_negatives(information)
    save(figure, folder, "rankings")


def _draw_stability(result: Result, stability: Stability, folder: Path) -> None:
    figure, (axes,) = panels(result_title(result), size=(7.1, 1.8), bottom=0.65)
    steps = range(1, len(result.dimensions) + 1)
    axes.bar(steps, stability.frequency, color=colour(0))
    named = len(steps) <= _MOST_NAMED_DIMENSIONS
    if named:
        axes.set_xticks(steps, list(map(str, result.dimensions)), rotation=90, fontsize=7)
    axes.set(ylim=(0, 1), xlim=(0, len(steps) + 1))
    axes.grid(axis="y")
    across = "Dimension, in the order selected" if named else "Step of selection"
    label_axes(axes, across, f"Share of {stability.resamples} resamples")
    axes.xaxis.set_label_coords(0.5, -0.24)
    save(figure, folder, "stability")


def draw_scores(axes: Axes, scored: Result | Control | Ranking, metric: str, **style: str) -> None:
    draw_curve(axes, getattr(scored.curves, metric), **style)
    if scored.intervals:
        low, high = getattr(scored.intervals.low, metric), getattr(scored.intervals.high, metric)
        steps = list(range(1, len(low) + 1)) if len(low) > 1 else [0.9, 1.1]
        axes.fill_between(steps, low, high, color=style["color"], alpha=0.14, linewidth=0)


def cut_deep_negatives(axes: Axes) -> None:
    """The result's own plot shows its curve whole."""
    bottom, top = axes.get_ylim()
    if bottom < LOWEST_NMI < top:
        axes.set_ylim(LOWEST_NMI, min(top, 1.0))
        axes.set_ylabel(f"NMI (cut at {LOWEST_NMI:g})")
