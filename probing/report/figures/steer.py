"""The figure of steering: what each method does to the text, against what it costs in loss."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from probing.report.figures.layout import Block, compose
from probing.report.figures.style import GREY, colour, marker
from probing.schema.fields import Interval
from probing.wording import shorten

if TYPE_CHECKING:
    from probing.outcomes.steer import SteerOutcome

_LINEAR_LOSS = 0.03  # nats


def steering_figure(outcome: "SteerOutcome") -> Figure:
    """With no judge there is no effect to show, and it sets the loss against the strength."""
    is_judged, unsteered = outcome.judge_label is not None, outcome.results[0]

    def panel(axes: Axes) -> None:
        for index, (method, name) in enumerate(outcome.method_names.items()):
            style: dict[str, Any] = {
                "color": GREY if method == "random" else colour(index),
                "marker": marker(index),
            }
            for sign in (1, -1):
                if len(path := outcome.path_of(method, sign)) == 1:
                    continue
                losses, spread = [each.loss_change for each in path], [each.loss_interval for each in path]
                across, up, bars = (
                    [each.strength for each in path],
                    losses,
                    {"yerr": _reaches(losses, spread)},
                )
                if is_judged:
                    across, up = losses, [each.judged_share or 0 for each in path]
                    bars = {
                        "xerr": bars["yerr"],
                        "yerr": _reaches(up, [each.judged_interval for each in path]),
                    }
                    for each, *place in zip(path[1:], across[1:], up[1:], strict=True):
                        _label(axes, f"{each.strength:g}", place, style["color"])
                axes.errorbar(
                    across, up, **bars, fmt="none", ecolor=style["color"], elinewidth=0.6, alpha=0.5
                )
                axes.plot(across, up, markevery=slice(1, None), label=name, **style)
        axes.plot(0, unsteered.judged_share or 0, "o", color="black", label="Unsteered")
        loss = "Rise in loss on held-out text (nats)"
        if is_judged:
            axes.set(
                xlabel=loss,
                ylabel=f"Share judged {shorten(str(outcome.judge_label), 24)}",
                ylim=(-0.03, 1.05),
            )
            axes.axhline(unsteered.judged_share or 0, color="black", linewidth=0.5, linestyle=":")
        else:
            axes.set(xlabel="Strength", ylabel=loss)
        (axes.set_xscale if is_judged else axes.set_yscale)("symlog", linthresh=_LINEAR_LOSS, linscale=0.5)
        axis = axes.xaxis if is_judged else axes.yaxis
        low, high = axis.get_data_interval()
        ticks = [
            each
            for each in (-1, -0.3, -0.1, -0.03, 0, 0.03, 0.1, 0.3, 1, 3, 10, 30)
            if low <= each <= 1.5 * high
        ]
        if len(ticks) > 1:
            axis.set_ticks(ticks, [f"{each:g}".replace("-", "−") for each in ticks])
        else:
            (axes.set_xscale if is_judged else axes.set_yscale)("linear")
        axis.set_minor_locator(NullLocator())
        axes.autoscale_view(scaley=not is_judged)

    title = f"{shorten(outcome.dataset, 40)}: {shorten(outcome.aim, 50)}\n{shorten(outcome.model)}"
    note = "Bars are 95% intervals." + " The number beside a point is its strength." * is_judged
    return compose(title, Block([panel], 1, height=2.6, cut=False, note=note))


def _label(axes: Axes, text: str, place: list[float], ink: str) -> None:
    axes.annotate(
        text.replace("-", "−"), (place[0], place[1]), (3, 3), textcoords="offset points", size=6.5, color=ink
    )


def _reaches(means: list[float], intervals: list[Interval | None]) -> Any:
    """How far each interval reaches below and above its mean."""
    ends = [interval or (mean, mean) for mean, interval in zip(means, intervals, strict=True)]
    return abs(np.transpose(ends) - means)
