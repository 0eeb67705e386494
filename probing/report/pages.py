"""Self-contained HTML reports. They have no script and make no request, so they open in any sandboxed frame."""

import base64
import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from matplotlib.figure import Figure

from probing.data.values import in_order
from probing.report.figures.drawing import save_figures
from probing.report.figures.result import number_figures, result_figures
from probing.report.figures.scatter import Scatter, draw_scatter
from probing.report.figures.study import Overview, bars_figure, mean_curves_figure, raw_against_best_figure
from probing.report.study_tables import MainTable, means_table, results_tables
from probing.report.verdict import baselines_table, controls_table, listed_values, rankings_table, with_values
from probing.report.view import CardView, card_views, views_of
from probing.schema.results import Plots, Result
from probing.stats.aggregates import group_by, leading, most_steps, score_at
from probing.studies.summary import StudyResult, StudySummary, at_last_step, same_values
from probing.wording import visible

if TYPE_CHECKING:
    from probing.outcomes.probe import ProbeOutcome
    from probing.outcomes.study import StudyOutcome


def write_page(template: str, folder: Path, **content: Any) -> None:
    page = (
        _templates()
        .get_template(template)
        .render(content, settings=content["outcome"].settings.model_dump(mode="json"))
    )
    (folder / "report.html").write_text(page, encoding="utf-8")


def cards_html(views: Sequence[CardView], opened: int) -> str:
    """The cards as HTML for a notebook."""
    return str(_templates().get_template("cards.html").module.section(views, opened))  # type: ignore[attr-defined]


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("probing.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        score=lambda number: "–" if number is None else f"{number:z.3f}".replace("-", "−"),
        brief=lambda number: f"{number:{'z.2f' if abs(number) >= 0.1 else 'z.2g'}}".replace("-", "−"),
        visible=visible,
        in_order=in_order,
        card_views=card_views,
        count_of=lambda number: f"{number:,}",
        as_json=lambda value: json.dumps(value, ensure_ascii=False),
        data_url=lambda png: "data:image/png;base64," + base64.b64encode(png).decode(),
    )
    return templates


# A report shows _MOST_CARDS in all, but at least _LEAST_CARDS for each attribute.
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


_MOST_SCATTERS = 6


@dataclass(frozen=True)
class Picture:
    name: str
    section: str
    """Where the report shows it: main, more or means."""
    caption: str
    draw: Callable[[], Figure]


def study_pictures(table: MainTable) -> dict[str, Picture]:
    """A study's figures, by the stem of each one's file. The first is the main one."""
    pictures: dict[str, Picture] = {}
    for picture in [*_overviews(table), *_means(table)] if table.chosen else []:
        name = _file_name(picture.name)
        while name in pictures:
            name += "_"
        pictures[name] = picture
    return pictures


def study_page(outcome: "StudyOutcome", folder: Path) -> dict[str, Any]:
    """What study.html needs. This also copies each probe's own report into the folder."""
    table = MainTable(outcome)
    return {
        "table": table,
        "sections": group_by(study_pictures(table).items(), lambda named: named[1].section),
        "means": means_table(outcome, wide=True)
        if len(outcome.summary.means) < len(outcome.results)
        else None,
        "all_results": results_tables(outcome, _copy_reports(outcome, folder)),
        "scatters": [
            (result, Scatter.read(outcome.member_files(result.member) / result.folder))
            for result in _clearest(at_last_step(table.chosen))
        ],
    }


def _copy_reports(outcome: "StudyOutcome", folder: Path) -> dict[int, str]:
    """Copy each probe's own report into the folder, and return the link to it by member."""
    (folder / "probes").mkdir(exist_ok=True)
    links: dict[int, str] = {}
    for member, (first, *_) in group_by(outcome.results, lambda each: each.member).items():
        seed = f" seed {first.seed}" if outcome.settings.seeds else ""
        name = _file_name(f"{member} {first.dataset_name} {first.series}{seed}")
        links[member] = f"probes/{name}.html"
        shutil.copyfile(outcome.member_files(member) / "report.html", folder / links[member])
    return links


def _overviews(table: MainTable) -> Iterator[Picture]:
    summary = table.outcome.summary
    for attribute in table.attributes:
        results = [each for each in table.outcome.results if each.attribute == attribute]
        overview = Overview(results, [each for each in table.chosen if each.attribute == attribute], summary)
        task = with_values(attribute, listed_values(results[0]) if same_values(results) else "values differ")
        score = results[0].curves.lead.label
        joint = next((each.layer_phrase for each in results if each.layer_widths), None)
        across = "against their number"
        if overview.has_axis:
            across = (
                "by layer"
                if overview.by_layer
                else f"over training, at {joint or 'the layer chosen at its end'}"
            )
        scores = f"{task}: test {score} of the {most_steps(results)} selected dimensions, {across}."
        caption = f"{scores} {table.intervals}{_overlap_caption(summary, attribute)}"
        section = "main" if attribute == table.attributes[0] else "more"
        yield Picture(f"overview_{attribute}", section, caption, overview.figure)
        if overview.has_axis:
            caption = f"{task}: test {score} at {joint or 'the chosen layer'}, as dimensions are added."
            yield Picture(f"curves_{attribute}", "more", caption, overview.curves_figure)
        if overview.has_maps:
            caption = f"{task}, pair by pair. Any overlap is at {joint or 'the layer where it is greatest'}."
            if summary.transfers:
                caption += (
                    f" Transfer is at {joint or 'the median chosen layer'}, "
                    f"with a dataset's own score on the diagonal. An AUROC well under 0.5 is a label that inverts."
                )
            yield Picture(f"pairs_{attribute}", "more", caption, overview.pairs_figure)


def _overlap_caption(summary: StudySummary, attribute: str) -> str:
    pairs = [pair for family in summary.overlaps if family.attribute == attribute for pair in family.pairs]
    if not pairs:
        return ""
    seeds = ", at the median seed; bars, for one pair, span the seeds" if pairs[0].shared_by_seed[1:] else ""
    caption = f" Overlap counts the dimensions selected for both of two datasets{seeds}."
    if any(pair.p_favoured is not None for pair in pairs):
        caption += f" “Different attributes” sets {attribute} in one against another attribute in the other."
    return caption


def _means(table: MainTable) -> Iterator[Picture]:
    """Figures of means, over the results that lead with the same score as the first.

    A mean over one thing is not drawn.
    """
    lead, shown = table.chosen[0].curves.lead, table.chosen[0].headlines[0]
    results = [each for each in at_last_step(table.chosen) if each.curves.lead == lead]
    datasets = len({each.dataset_name for each in results})
    attributes = len({each.attribute for each in results})
    if datasets > 1 or attributes > 1:
        yield Picture(
            "mean_curves",
            "means",
            "Mean scores, as dimensions are added.",
            partial(mean_curves_figure, results),
        )
    if datasets > 1 and attributes > 1:
        for name, title, by in (
            ("by_attribute", f"{shown.label} by attribute: mean over datasets", lambda each: each.attribute),
            ("by_dataset", f"{shown.label} by dataset: mean over attributes", lambda each: each.dataset_name),
        ):
            yield Picture(name, "means", f"{title}.", partial(bars_figure, results, by, title))
    if shown != lead:
        for series, own in group_by(results, lambda result: result.series).items():
            caption = f"{series}. Where the lines part, the running maximum hides a fall in the raw score."
            yield Picture(
                f"raw_{lead.name}_{series}", "means", caption, partial(raw_against_best_figure, own)
            )


def _clearest(results: list[StudyResult]) -> list[StudyResult]:
    """Each series' best result on two dimensions."""
    groups = list(group_by(results, lambda result: result.series).values())[:_MOST_SCATTERS]
    return [max(group, key=lambda result: score_at(result, result.curves.lead.name, 2)) for group in groups]


def _file_name(name: str) -> str:
    """A name that is safe in any file system and URL."""
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:120]
