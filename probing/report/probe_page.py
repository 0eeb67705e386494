"""A probe's report, and the figures in each result's folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probing.report.card_view import CardView, views_of
from probing.report.figures.numbers import number_figures
from probing.report.figures.result import result_figures
from probing.report.figures.scatter import Scatter, draw_scatter
from probing.report.figures.style import save_figures
from probing.report.tables import baselines_table, controls_table, rankings_table
from probing.schema.plots import Plots
from probing.schema.results import Result
from probing.stats.aggregates import group_by, leading

if TYPE_CHECKING:
    from probing.outcomes.probe import ProbeOutcome

# With more attributes, each shows fewer cards, but never under the least.
_MOST_CARDS, _LEAST_CARDS = 80, 5


@dataclass(frozen=True)
class _Attribute:
    """The page describes an attribute's best layer, and only lists the others."""

    result: Result
    others: list[Result]
    cards: list[CardView]
    pictures: dict[str, bytes]
    scatters: list[Scatter]


def draw_result(result: Result, plots: Plots, folder: Path) -> None:
    figures = dict(result_figures(result)) | dict(
        number_figures(result, plots.trends) if plots.trends else ()
    )
    save_figures({f"{name}.png": figure for name, figure in figures.items()}, folder)
    # The report shows every scatter that it finds, and an earlier request may have asked for other pairs.
    for earlier in folder.glob("scatter_*"):
        earlier.unlink()
    for index, plane in enumerate(plots.planes):
        draw_scatter(
            result, plane, folder, "_".join(["scatter", *map(str, plane.dimensions if index else ())])
        )


def probe_page(outcome: "ProbeOutcome", root: Path) -> dict[str, Any]:
    """What probe.html needs, from the results' folders under `root`."""
    groups = group_by(outcome.results, lambda result: result.attribute).values()
    return {
        "attributes": [
            _attribute(group, root, max(_LEAST_CARDS, _MOST_CARDS // len(groups))) for group in groups
        ],
        "baselines": baselines_table(outcome.results),
        "controls_table": controls_table,
        "rankings_table": rankings_table,
    }


def _attribute(layers: list[Result], root: Path, most_cards: int) -> _Attribute:
    best = leading(layers)
    folder = root / best.folder
    scatters = sorted(path.stem for path in folder.glob("scatter*.json"))
    return _Attribute(
        best,
        [result for result in layers if result is not best],
        views_of(best)[:most_cards],
        {path.stem: path.read_bytes() for path in folder.glob("*.png")},
        [Scatter.read(folder, name) for name in scatters],
    )
