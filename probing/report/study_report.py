"""A study's files: tables, figures, and the page that shows them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from probing.progress import Progress
from probing.report.figures.heat import draw_layers, draw_overlap
from probing.report.figures.study_figures import draw_bars, draw_mean_curves, draw_raw_against_bound, titled
from probing.report.figures.style import shorten
from probing.report.html import read_scatter, write_page
from probing.report.rows import write_study_tables
from probing.stats.aggregates import group_by
from probing.study.summary import StudyOutcome, StudyResult

_MOST_SCATTERS = 6


@dataclass(frozen=True)
class _Picture:
    name: str
    section: str | None
    """Where the report shows it. None for a figure that is only kept as a file."""
    caption: str
    draw: Callable[[Path, str], None]


def write_study_files(
    outcome: StudyOutcome, folder: Path, read_artifact: Callable[[int, str], bytes], progress: Progress
) -> None:
    """`read_artifact(member, name)` gives one of that member's files, for the scatters in the report."""
    figures = folder / "figures"
    figures.mkdir(parents=True, exist_ok=True)
    write_study_tables(outcome, folder)

    headline = _deepest_layers(outcome.results)
    pictures = list(_pictures(outcome, headline)) if headline else []
    shown: dict[str, list[tuple[bytes, str]]] = {}
    taken: set[str] = set()
    for done, picture in enumerate(pictures):
        progress("drawing figures", done, len(pictures))
        name = _file_name(picture.name, taken)
        picture.draw(figures, name)
        if picture.section:
            shown.setdefault(picture.section, []).append(
                ((figures / f"{name}.png").read_bytes(), picture.caption)
            )

    write_page(
        "study.html",
        folder,
        title=f"Study: {outcome.settings.name}",
        settings=outcome.settings.model_dump(mode="json"),
        outcome=outcome,
        pictures=shown,
        scatters=[
            (result, read_scatter(partial(read_artifact, result.member), f"{result.folder}/scatter"))
            for result in _clearest(headline)
        ],
    )


def _pictures(outcome: StudyOutcome, headline: list[StudyResult]) -> Iterator[_Picture]:
    caption = "Mean running maxima of accuracy and NMI, as dimensions are added."
    yield _Picture("mean_curves", "means", caption, partial(draw_mean_curves, headline))
    for name, title, by in (
        ("by_attribute", "LBNMI by attribute: mean over datasets", lambda result: result.attribute),
        ("by_treebank", "LBNMI by dataset: mean over attributes", lambda result: result.treebank_name),
    ):
        yield _Picture(name, "means", f"{title}.", partial(draw_bars, headline, by, title))

    for series, results in group_by(headline, lambda result: result.series).items():
        caption = f"{series}. Where the lines part, the running maximum hides a fall in the raw score."
        yield _Picture(f"raw_nmi_{series}", "raw", caption, partial(draw_raw_against_bound, results))

    for series, results in group_by(outcome.results, lambda result: result.series).items():
        if len({result.layer for result in results}) > 1:
            title = titled(f"{shorten(series)}: mean over datasets", results)
            draw = partial(draw_layers, results, title, pdf=True)
            yield _Picture(f"layers_{series}", "layers", f"{series}, by layer and attribute.", draw)

    deepest = {result.series: result.layer for result in headline}
    for family in outcome.summary.overlaps:
        title = titled(
            f"{shorten(family.attribute)}\n{shorten(family.series)}, layer {family.layer}", headline
        )
        yield _Picture(
            f"overlap_{family.series}_{family.attribute}_layer_{family.layer}",
            "overlap" if family.layer == deepest[family.series] else None,
            f"{family.attribute}: {family.series}, layer {family.layer}",
            partial(draw_overlap, family.pairs, title),
        )


def _deepest_layers(results: list[StudyResult]) -> list[StudyResult]:
    """Series are compared at a layer fixed in advance: the best one on test would flatter them."""
    deepest = {
        series: max(result.layer for result in group)
        for series, group in group_by(results, lambda result: result.series).items()
    }
    return [result for result in results if result.layer == deepest[result.series]]


def _clearest(results: list[StudyResult]) -> list[StudyResult]:
    """Each series' best result on two dimensions."""
    groups = list(group_by(results, lambda result: result.series).values())[:_MOST_SCATTERS]
    return [max(group, key=lambda result: result.curves.nmi[:2][-1]) for group in groups]


def _file_name(name: str, taken: set[str]) -> str:
    """Safe in any file system and URL, and new."""
    safe = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:120]
    while safe in taken:
        safe += "_"
    taken.add(safe)
    return safe
