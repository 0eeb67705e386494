"""The figures of patching and steering."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from probing.report.figures.drawing import (
    COLUMN,
    GREY,
    Block,
    colour,
    compose,
    draw_line,
    draw_matrix,
    line_style,
    marker,
    step_axes,
    text_width,
)
from probing.schema.edits import PatchResult
from probing.schema.fields import Interval
from probing.wording import shorten

if TYPE_CHECKING:
    from probing.outcomes.patch import PatchOutcome
    from probing.outcomes.steer import SteerOutcome


RANKING_NAMES = {
    "effect": "By effect",
    "probe": "The probe's",
    "mean_difference": "Mean difference",
    "random": "Random",
}


def curves_figure(outcome: "PatchOutcome", result: PatchResult) -> Figure:
    has_nmi = any(ranking.nmi for ranking in result.rankings.values())
    shown = {"nmi": ("What they encode", "NMI")} if has_nmi else {}
    shown |= {
        "recovery": ("What patching them does", "Recovery"),
        "flipped": ("Decisions that change", "Flipped"),
    }
    if result.rankings["effect"].faithfulness:
        shown["faithfulness"] = ("What keeping only them preserves", "Faithfulness")

    def panel(metric: str, heading: str, label: str, axes: Axes) -> None:
        for name, ranking in result.rankings.items():
            style = line_style(list(RANKING_NAMES).index(name), RANKING_NAMES[name])
            style |= {"color": GREY} if name == "random" else {}
            intervals = getattr(ranking, f"{metric}_intervals", None)
            bounds = np.transpose(intervals) if intervals else None
            if curve := getattr(ranking, metric):
                draw_line(axes, curve, bounds, **style)
        if hasattr(result.whole, metric):
            axes.axhline(getattr(result.whole, metric), color="black", linewidth=0.8, label="Whole site")
        axes.plot([1, 1], [0, 1], ls="")  # The scale always reaches from 0 to 1.
        axes.set_title(heading)
        step_axes(axes, max(len(ranking.dimensions) for ranking in result.rankings.values()), label)
        axes.set_xlabel(f"{result.unit.title()}s")

    panels = [partial(panel, metric, *words) for metric, words in shown.items()]
    return compose(_title(outcome, result.place), Block(panels, 2 if len(panels) == 4 else 3))


def map_figure(outcome: "PatchOutcome") -> Figure:
    """A heat map by layer and position, of a circuit's units or else of each layer's whole site."""
    first = outcome.results[0]
    if first.layer_widths:
        effect, shared = first.rankings["effect"], first.also_probed or []
        placed = zip(effect.dimensions, effect.dimension_names, first.circuit_by_position, strict=False)
        rows = {
            ("• " if name in shared else "") + name: by_position
            for _, name, by_position in sorted(placed, reverse=True)
        }
        place, label, least = f"{first.place}: the first {len(rows)} by effect", "Estimated recovery", 0.1
        has_gaps = any(all(offset not in row for row in rows.values()) for offset in outcome.example)
        note = ("Nothing was patched in a white column. " if has_gaps else "") + (
            "• The probe chose it too." if shared else ""
        )
    else:
        rows = {f"Layer {result.layer}": result.by_position for result in outcome.results[::-1]}
        place = f"{first.site}, the whole site at one sub-token"
        label = "Recovery on training pairs"
        least = 1.0
        note = ""
    cells = np.array([[row.get(offset, np.nan) for offset in outcome.example] for row in rows.values()])
    tokens = [
        f"{shorten(token, 10)}\n{offset:+d}".replace("+0", "last").replace("-", "−")
        for offset, token in outcome.example.items()
    ]
    # The scale has a minimum, or a map of nothing would look like a finding.
    top = float(np.nanmax(abs(cells), initial=least))

    def panel(axes: Axes) -> None:
        draw_matrix(
            axes,
            cells,
            list(rows),
            tokens,
            scale=(-top, top),
            label=label,
            text=lambda *cell: f"{cells[cell]:.2f}" if abs(cells[cell]) >= 0.005 else "",
        )
        axes.set_xlabel("Position, with one pair's sub-tokens")

    height, width = max(1.4, 0.19 * len(rows)), max(2, len(tokens) * max(0.4, text_width(tokens)))
    title = _title(outcome, place, with_position=bool(first.layer_widths))
    return compose(title, Block([panel], 1, height, width, cut=False, note=note), width=COLUMN)


def _title(outcome: "PatchOutcome", place: str, *, with_position: bool = True) -> str:
    how = f"{outcome.method}, position: {outcome.position}" if with_position else outcome.method
    return f"{shorten(outcome.name, 50)} ({how})\n{shorten(outcome.settings.model)}, {shorten(place, 60)}"


_LINEAR_LOSS = 0.03  # nats


def steering_figure(outcome: "SteerOutcome") -> Figure:
    """The judged share against the rise in loss. With no judge, the rise in loss against the strength."""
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
                across = [each.strength for each in path]
                up = losses
                bars = {"yerr": _reaches(losses, spread)}
                if is_judged:
                    across, up = losses, [each.judged_share or 0 for each in path]
                    bars = {
                        "xerr": bars["yerr"],
                        "yerr": _reaches(up, [each.judged_interval for each in path]),
                    }
                    for each, *place in zip(path[1:], across[1:], up[1:], strict=True):
                        _label(axes, f"{each.strength:g}" if each.strength else "", place, style["color"])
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
    note = "Bars are 95% intervals." + (" The number beside a point is its strength." if is_judged else "")
    return compose(title, Block([panel], 1, height=2.6, cut=False, note=note))


def _label(axes: Axes, text: str, place: list[float], ink: str) -> None:
    axes.annotate(
        text.replace("-", "−"), (place[0], place[1]), (3, 3), textcoords="offset points", size=6.5, color=ink
    )


def _reaches(means: list[float], intervals: list[Interval | None]) -> Any:
    """How far each interval reaches below and above its mean."""
    ends = [interval or (mean, mean) for mean, interval in zip(means, intervals, strict=True)]
    return abs(np.transpose(ends) - means)
