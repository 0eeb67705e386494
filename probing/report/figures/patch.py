"""Figures of patching: what each ranking encodes beside what it does, and where in the model the effect lies."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probing.report.figures.layout import COLUMN, Block, compose
from probing.report.figures.plots import draw_line, draw_matrix, step_axes
from probing.report.figures.style import GREY, line_style, text_width
from probing.schema.patches import PatchResult
from probing.wording import shorten

if TYPE_CHECKING:
    from probing.outcomes.patch import PatchOutcome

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
    """By layer and position: a circuit's units, or else each layer's whole site."""
    first = outcome.results[0]
    if first.layer_widths:
        effect, shared = first.rankings["effect"], first.also_probed or []
        placed = zip(effect.dimensions, effect.dimension_names, first.circuit_by_position, strict=False)
        rows = {
            "• " * (name in shared) + name: by_position
            for _, name, by_position in sorted(placed, reverse=True)
        }
        place, label, least = f"{first.place}: the first {len(rows)} by effect", "Estimated recovery", 0.1
        has_gaps = any(all(offset not in row for row in rows.values()) for offset in outcome.example)
        note = "Nothing was patched in a white column. " * has_gaps + "• The probe chose it too." * bool(
            shared
        )
    else:
        rows = {f"Layer {result.layer}": result.by_position for result in outcome.results[::-1]}
        place, label, least = (
            f"{first.site}, the whole site at one sub-token",
            "Recovery on training pairs",
            1.0,
        )
        note = ""
    cells = np.array([[row.get(offset, np.nan) for offset in outcome.example] for row in rows.values()])
    tokens = [
        f"{shorten(token, 10)}\n{offset:+d}".replace("+0", "last").replace("-", "−")
        for offset, token in outcome.example.items()
    ]
    # The scale has a least reach, or a map of nothing would look like a finding.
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
