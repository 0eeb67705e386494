"""A probe's report: the answer, one figure, the cards, and then the doubts, the checks and the settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from probing.report.card_view import CardView, views_of
from probing.report.figures.cards import MOST_DRAWN, cards_figure
from probing.report.figures.comparisons import by_layer_figure, layer_map_figure
from probing.report.figures.result import answer_figure
from probing.report.figures.scatter import Scatter
from probing.report.figures.style import result_title, save, shorten
from probing.report.html import write_page
from probing.report.probe.answer import answers
from probing.report.probe.view import controls_table, probe_view, rankings_table
from probing.schema.results import ProbeOutcome, Result
from probing.stats.aggregates import group_by, leading

# With more attributes, each shows fewer cards, but never under the least.
_MOST_CARDS, _LEAST_CARDS = 80, 5
_PICTURES = ("predicted", "trends", "controls", "rankings", "stability")


@dataclass(frozen=True)
class _Attribute:
    """The page tells of its best layer, and only lists the others."""

    result: Result
    others: list[Result]
    cards: list[CardView]
    pictures: dict[str, bytes]
    scatters: list[Scatter]


def write_probe_report(outcome: ProbeOutcome, folder: Path) -> None:
    """Write `report.html`, and the figures that are for print, from the results' files under `folder`."""
    results = outcome.results
    groups = group_by(results, lambda result: result.attribute).values()
    if results:
        save(answer_figure(results), folder, "answer", pdf=True)
    if len(results) > len(groups):
        _draw_layers(results, folder)
    write_page(
        "probe.html",
        folder,
        title=f"Probe of {results[0].dataset if results else outcome.settings.dataset}",
        settings=outcome.settings.model_dump(mode="json"),
        outcome=outcome,
        view=probe_view(results, outcome.settings, outcome.skipped, outcome.notes, outcome.unit),
        figure=(folder / "answer.png").read_bytes() if results else None,
        attributes=[
            _attribute(group, folder, max(_LEAST_CARDS, _MOST_CARDS // len(groups))) for group in groups
        ],
        answers=answers(results),
        controls_table=controls_table,
        rankings_table=rankings_table,
    )


def _attribute(layers: list[Result], root: Path, most_cards: int) -> _Attribute:
    best = leading(layers)
    folder, cards = root / best.folder, views_of(best)
    if best.cards:
        save(cards_figure(cards[:MOST_DRAWN], result_title(best)), folder, "cards", pdf=True)
    scatters = sorted(path.stem for path in folder.glob("scatter*.json"))
    return _Attribute(
        best,
        [result for result in layers if result is not best],
        cards[:most_cards],
        {path.stem: path.read_bytes() for path in folder.glob("*.png") if path.stem in _PICTURES},
        [Scatter.read(lambda file: (folder / file).read_bytes(), name) for name in scatters],
    )


def _draw_layers(results: Sequence[Result], folder: Path) -> None:
    first = results[0]
    labels = " (model-labelled)" * first.model_labelled
    title = f"{shorten(first.dataset)}{labels}\n{shorten(first.model_name)}, {first.estimator}"
    save(by_layer_figure(results, title), folder, f"{first.curves.lead.name}_by_layer", pdf=True)
    save(layer_map_figure(results, title, lambda result: result.attribute), folder, "layers")
