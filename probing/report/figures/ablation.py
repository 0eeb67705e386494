"""The figure of an ablation: what it costs, and how that goes with what a probe can read."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from probing.report.figures.drawing import (
    COLUMN,
    GREY,
    PAGE,
    Block,
    compose,
    draw_line,
    line_style,
    step_axes,
)
from probing.schema.ablation import AblationResult
from probing.wording import shorten

if TYPE_CHECKING:
    from probing.outcomes.ablate import AblateOutcome

_NAMES = {"given": "Those named", "effect": "By effect", "probe": "The probe's", "random": "Random"}
# Estimated effects within this many nats of 0 are on a linear scale, and the rest on a logarithmic one.
_LINEAR_EFFECT = 1e-3


def ablation_figure(outcome: "AblateOutcome") -> Figure:
    """A row for each value."""
    panels = []
    for result in outcome.results:
        name = shorten(outcome.name_of(result), 28)
        panels.append(partial(_losses, outcome, result, f"Loss on {name}", "loss"))
        if result.other_examples:
            panels.append(partial(_losses, outcome, result, "Loss on the others", "other_loss"))
            panels.append(partial(_readable_and_relied_on, result))
    title = f"{shorten(outcome.dataset)}, {shorten(outcome.model)}\nEach {outcome.noun} is set to {outcome.setting}"
    columns = len(panels) // len(outcome.results)
    block = Block(panels, columns, height=1.35, cut=False, note="Bands are 95% intervals.")
    return compose(title, block, width=PAGE if columns > 1 else COLUMN)


def _style(name: str) -> dict[str, Any]:
    style = line_style(["effect", "probe", "given", "random"].index(name), _NAMES[name])
    return style | {"color": GREY} if name == "random" else style


def _losses(outcome: "AblateOutcome", result: AblationResult, title: str, curve: str, axes: Axes) -> None:
    for name, ranking in result.rankings.items():
        intervals = getattr(ranking, f"{curve}_intervals")
        draw_line(
            axes,
            getattr(ranking, f"{curve}_change"),
            np.transpose(intervals) if intervals else None,
            **_style(name),
        )
    # Both of a value's panels get one scale.
    ends = [
        end for each in result.rankings.values() for end in np.ravel(each.loss_intervals or each.loss_change)
    ]
    axes.plot([1, 1], [min(0, *ends), max(ends)], ls="")
    step_axes(axes, max(len(each.loss_change) for each in result.rankings.values()), "Rise, nats")
    axes.set(title=title, xlabel=f"{outcome.noun[0].upper()}{outcome.noun[1:]}s ablated")


def _readable_and_relied_on(result: AblationResult, axes: Axes) -> None:
    axes.plot(*np.transpose(result.cloud), ".", color="#bbbbbb", ms=2, mew=0, rasterized=True)
    for name, ranking in result.rankings.items():
        if name != "random":
            axes.plot(
                ranking.aurocs or [],
                ranking.estimates,
                "^" if name == "probe" else "o",
                color=_style(name)["color"],
                mew=0,
            )
    lead = result.rankings[result.lead]
    place = (lead.aurocs or [0.5])[0], lead.estimates[0]
    side = -1 if place[0] > 0.5 else 1
    axes.annotate(
        lead.dimension_names[0],
        place,
        (4 * side, 0),
        textcoords="offset points",
        size=6.5,
        va="center",
        ha="right" if side < 0 else "left",
    )
    axes.set_yscale("symlog", linthresh=_LINEAR_EFFECT)
    axes.yaxis.set_major_formatter(lambda effect, _: f"{effect:g}".replace("-", "−"))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set(
        title="Readable, and relied on",
        xlabel="AUROC alone",
        ylabel="Estimated rise, nats",
        xlim=(-0.03, 1.03),
    )
