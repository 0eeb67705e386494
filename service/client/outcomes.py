"""Results as the client hands them over: the stored records, with tables added."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probing.report.card_view import card_rows, cards_view
from probing.report.patch_view import patch_rows, patch_view
from probing.report.probe.view import probe_view
from probing.report.rows import prediction_rows, summary_rows, tidy_rows, to_dataframe
from probing.report.steer.view import steer_rows, steer_view
from probing.report.stored import read_results, read_study
from probing.report.study.view import study_view
from probing.report.view import View, Viewed
from probing.schema.applications import ApplyOutcome
from probing.schema.cards import CardsOutcome
from probing.schema.patches import PatchOutcome
from probing.schema.results import ProbeOutcome, Result
from probing.schema.steering import SteerOutcome
from probing.studies.summary import StudyOutcome
from service.client.handle import RemoteJob
from tasks.pages import comparison_page, curves_page

if TYPE_CHECKING:
    import pandas

    from probing.report.pairing import Side


class ProbeResults(Viewed, ProbeOutcome):
    def _view(self) -> View:
        return probe_view(self.results, self.settings, self.skipped, self.notes, self.unit)

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row per attribute, layer and step."""
        return to_dataframe(tidy_rows(_with_origin(self)))


class StudyResults(Viewed, StudyOutcome):
    def _view(self) -> View:
        return study_view(self)

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row per result and step."""
        return to_dataframe(tidy_rows(_with_origin(self)))


class Predictions(ApplyOutcome):
    def to_dataframe(self) -> "pandas.DataFrame":
        """One row per result and word."""
        return to_dataframe(prediction_rows(self.predictions, self.unit))


class CardResults(Viewed, CardsOutcome):
    def _view(self) -> View:
        return cards_view(self.results, self.notes)

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row per card, without its texts."""
        return to_dataframe(card_rows(self.results))


class PatchResults(Viewed, PatchOutcome):
    def _view(self) -> View:
        return patch_view(self)

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row per layer, ranking and step."""
        return to_dataframe(patch_rows(self))


class SteerResults(Viewed, SteerOutcome):
    def _view(self) -> View:
        return steer_view(self)

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row per method, strength and generation."""
        return to_dataframe(steer_rows(self))


@dataclass(frozen=True)
class Comparison:
    """The results of several past jobs, side by side."""

    results: list[Result]
    mlflow_url: str | None
    """MLflow's page that compares their runs. None until all are in MLflow, and for folders."""
    curves_url: str | None = None
    """MLflow's plot of their curves, the first 40 of them."""

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row per result and step."""
        return to_dataframe(tidy_rows(self.results))

    def summary(self) -> "pandas.DataFrame":
        """One row per result, with the scores of its last step."""
        return to_dataframe(summary_rows(self.results))

    def save_figure(self, path: str | os.PathLike[str]) -> None:
        """Draw each result's leading score and its interval, at a size for print, into a .pdf, .svg or .png file."""
        from probing.report.figures.comparisons import draw_comparison  # noqa: PLC0415 (matplotlib)

        draw_comparison(self.results, Path(path).expanduser())


def side_of(found: Path | RemoteJob[Any]) -> "Side":
    """Fetch the results, with a way to fetch each one's scores."""
    from probing.report.pairing import Side, side_in_folder  # noqa: PLC0415 (SciPy)

    if isinstance(found, Path):
        return side_in_folder(found)
    results, fetch = _with_origin(found.results(), found.id), cache(found.artifact)
    return Side(results, lambda result: fetch(f"{result.folder}/test_scores.csv"))


def results_of(found: Sequence[Path | RemoteJob[Any]]) -> list[Result]:
    """A study holds its members' results, so those are not fetched again where both are listed."""
    ids = {each.id for each in found if isinstance(each, RemoteJob)}
    results: list[Result] = []
    for each in found:
        if isinstance(each, Path):
            study = read_study(each)
            results += study.results if study else read_results(each).values()
        elif each.last_status.parent_id not in ids:
            results += _with_origin(each.results(), each.id)
    return results


def _with_origin(outcome: ProbeOutcome | StudyOutcome, job_id: str | None = None) -> list[Result]:
    """The first release recorded these with the request alone."""
    origin = outcome.settings.model_dump(include={"seed", "split_by"}) | {"job_id": job_id}
    return [each.model_copy(update=origin) if each.seed is None else each for each in outcome.results]


def comparison_of(found: Sequence[Path | RemoteJob[Any]], results: list[Result]) -> Comparison:
    # A folder does not say where its MLflow is.
    jobs = [each.last_status for each in found if isinstance(each, RemoteJob)]
    pages = [job.mlflow_url for job in jobs if job.mlflow_url]
    runs = list(dict.fromkeys(result.run_id for result in results))
    if not runs or None in runs or len(pages) < len(found):
        return Comparison(results, None)
    front = pages[0].partition("#")[0]
    shown = list(dict.fromkeys(str(job.experiment_id) for job in jobs)), list(map(str, runs))
    return Comparison(
        results,
        front + comparison_page(*shown),
        front + curves_page(*shown, results[0].curves.lead.summary.name),
    )
