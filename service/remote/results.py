"""Results as the client hands them over: the stored records, with tables added."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from probing.report.rows import summary_rows, to_dataframe
from probing.schema.results import ProbeOutcome, Result
from probing.study.summary import StudyOutcome
from service.documents import JobStatus

if TYPE_CHECKING:
    import pandas


class ProbeResults(ProbeOutcome):
    def to_dataframe(self) -> "pandas.DataFrame":
        """One row per attribute, layer and step."""
        return to_dataframe(self.results)


class StudyResults(StudyOutcome):
    def to_dataframe(self) -> "pandas.DataFrame":
        """One row per result and step."""
        return to_dataframe(self.results)


@dataclass(frozen=True)
class Comparison:
    """The results of several past jobs, side by side."""

    results: list[Result]
    mlflow_url: str | None
    """MLflow's page that compares their runs. None until all are in MLflow, and for folders."""

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row per result and step."""
        return to_dataframe(self.results)

    def summary(self) -> "pandas.DataFrame":
        """One row per result, with the scores of its last step."""
        import pandas

        return pandas.DataFrame(summary_rows(self.results))

    def save_figure(self, path: str | os.PathLike[str]) -> None:
        """Draw each result's NMI and its interval, at a size for print, into a .pdf, .svg or .png file."""
        from probing.report.comparisons import draw_comparison

        draw_comparison(self.results, Path(path).expanduser())


def comparison_link(jobs: Sequence[JobStatus | None], results: Sequence[Result]) -> str | None:
    """None among the jobs stands for a folder, which does not say where its MLflow is."""
    pages = [job.mlflow_url for job in jobs if job and job.mlflow_url]
    runs = list(dict.fromkeys(result.run_id for result in results))
    if not runs or None in runs or len(pages) < len(jobs):
        return None
    lists = {"runs": runs, "experiments": list(dict.fromkeys(job.experiment_id for job in jobs if job))}
    query = "&".join(f"{name}={quote(json.dumps(ids, separators=(',', ':')))}" for name, ids in lists.items())
    return f"{pages[0].partition('/#/')[0]}/#/compare-runs?{query}"
