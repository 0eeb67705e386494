"""The figure of a monitor: its texts' scores, and with labels the ROC curves."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from probing.report.figures.drawing import COLUMN, GREY, PAGE, Block, colour, compose, line_style
from probing.wording import shorten

if TYPE_CHECKING:
    from probing.outcomes.monitor import MonitorOutcome


def monitor_figure(outcome: "MonitorOutcome", names: Mapping[str, str]) -> Figure:
    rate = outcome.monitor.false_positive_rate

    def scores(axes: Axes) -> None:
        edges = np.histogram_bin_edges(
            [outcome.threshold, *(each.score for each in outcome.texts)], 30
        ).tolist()
        kinds = {
            False: ("Ordinary", GREY),
            True: (shorten(outcome.monitor.value, 24), colour(3)),
            None: ("Texts", GREY),
        }
        for label, (name, ink) in kinds.items():
            if own := [each.score for each in outcome.texts if each.label is label]:
                axes.hist(own, edges, color=ink, alpha=0.6, label=name)
        axes.axvline(outcome.threshold, color="black", linewidth=0.8, label="Threshold")
        axes.set(title="Each text's highest window", xlabel="Score", ylabel="Texts")

    def curves(axes: Axes) -> None:
        for index, (name, each) in enumerate(outcome.detection.items()):
            axes.plot(*np.transpose(each.roc), **line_style(index, names[name]))
            axes.plot(each.false_positive_rate, each.recall, "o", color=colour(index), clip_on=False)
        axes.set_xscale("symlog", linthresh=rate, linscale=0.5)
        ticks = sorted({0, rate, 0.1, 1})
        axes.set_xticks(ticks, [f"{100 * each:g}%" for each in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set(title="ROC, with a dot at each threshold", xlabel="Ordinary texts flagged", ylabel="Recall")
        axes.set(xlim=(0, 1), ylim=(0, 1.02))

    title = (
        f"{shorten(outcome.dataset)}: watching for {shorten(outcome.monitor.value)}\n{shorten(outcome.model)}"
    )
    panels = [scores, curves] if outcome.detection else [scores]
    return compose(title, Block(panels, height=1.8, cut=False), width=PAGE if outcome.detection else COLUMN)
