"""Past probes and studies side by side, whether they are jobs or folders."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probing.outcomes.folders import read_outcome, read_probe
from probing.outcomes.probe import ProbeOutcome
from probing.report.rows import summary_rows, tidy_rows, to_dataframe
from probing.schema.results import Result
from service.client.handle import RemoteJob
from tasks.kinds import probe_results
from tasks.pages import comparison_page, curves_page

if TYPE_CHECKING:
    import pandas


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


def outcome_of(found: Path | RemoteJob[Any]) -> Any:
    """Its results name the job that found them, even if they were stored before results did."""
    if isinstance(found, Path):
        return read_probe(found) if (stored := read_outcome(found)) is None else stored
    outcome = found.results()
    results = [
        each if each.job_id else each.model_copy(update={"job_id": found.id}) for each in outcome.results
    ]
    return outcome.model_copy(update={"results": results})


def results_of(found: Sequence[Path | RemoteJob[Any]]) -> list[Result]:
    """A study holds its members' results, so those are not fetched again where both are listed."""
    ids = {each.id for each in found if isinstance(each, RemoteJob)}
    wanted = (each for each in found if isinstance(each, Path) or each.last_status.parent_id not in ids)
    return [result for each in wanted for result in probe_results(outcome_of(each))]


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
        front + curves_page(*shown, results[0].headlines[0].name),
    )


def probe_of(found: Path | RemoteJob[Any]) -> ProbeOutcome:
    return read_probe(found) if isinstance(found, Path) else outcome_of(found)
