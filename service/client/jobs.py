"""A handle on one job of any kind, and past probes and studies side by side."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar
from urllib.parse import quote

from probing.errors import DimprobeError
from probing.io.output import deliver
from probing.outcomes.base import Outcome, temporary_files
from probing.outcomes.folders import read_outcome, read_probe
from probing.outcomes.probe import ProbeOutcome
from probing.progress import Progress
from probing.report.rows import summary_rows, tidy_rows, to_dataframe
from probing.schema.results import Result, leading_curves
from service.client.connection import Connection, ServiceError
from service.documents import API_PREFIX, ArtifactList, Changes, JobStatus
from tasks.job import State
from tasks.kinds import probe_results
from tasks.pages import comparison_page, curves_page
from tasks.storage.artifacts import leaves_its_folder

if TYPE_CHECKING:
    import pandas


_LONGEST_PAUSE_SECONDS = 1.0
_MLFLOW_PATIENCE_SECONDS = 120


Found = TypeVar("Found", bound=Outcome)


class JobFailedError(DimprobeError):
    """The job failed or was cancelled. `status` is how it ended."""

    def __init__(self, status: JobStatus) -> None:
        ending = "was cancelled." if status.state == State.CANCELLED else f"failed: {status.error}"
        super().__init__(f"Job {status.id} {ending}", field=status.error_field)
        self.status = status


class RemoteJob(Generic[Found]):
    def __init__(
        self, connection: Connection, route: str, outcome_model: type[Found], status: JobStatus
    ) -> None:
        self.id = status.id
        self.last_status = status
        """The status as of the last call that asked the server."""
        self._connection = connection
        self._outcome_model = outcome_model
        self._route = f"{route}/{status.id}"

    def __repr__(self) -> str:
        return f"<{self.last_status.kind} job {self.id}, last seen {self.last_status.state}>"

    def status(self) -> JobStatus:
        return self._update("GET", "")

    def cancel(self) -> JobStatus:
        return self._update("POST", "/cancel")

    def retry(self) -> JobStatus:
        """Queue the job again if it failed or was cancelled; of a study, only the probes that did."""
        return self._update("POST", "/retry")

    def wait(self, timeout: float | None = None) -> Found:
        """The results, once the job has succeeded. Raises JobFailedError, or TimeoutError.

        It also waits until their runs in MLflow are complete, unless MLflow is down.
        """
        give_up = time.monotonic() + (float("inf") if timeout is None else timeout)
        with self._connection.progress() as progress:
            pause = 0.05
            while not (status := self.status()).state.is_final:
                if time.monotonic() > give_up:
                    raise TimeoutError(
                        f"Job {self.id} is still {status.state} after {timeout} s, and goes on."
                    )
                report_status(status, progress)
                time.sleep(pause)
                pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
            if status.state != State.SUCCEEDED:
                raise JobFailedError(status)
            give_up = min(give_up, time.monotonic() + _MLFLOW_PATIENCE_SECONDS)
            while status.tracking == "pending" and not status.tracking_error and time.monotonic() < give_up:
                progress("logging to MLflow", 0, 0)
                time.sleep(0.25)
                status = self.status()
        return self.results()

    def results(self) -> Found:
        """The same kind of outcome as the library returns. Its files are downloaded if something needs them."""
        outcome = self._connection.document(self._outcome_model, "GET", f"{self._route}/results")
        return outcome.stored_in(temporary_files(self.download))

    def csv(self) -> str:
        response = self._connection.request("GET", f"{self._route}/results", params={"format": "csv"})
        return response.content.decode()

    def artifacts(self) -> list[str]:
        return self._connection.document(ArtifactList, "GET", f"{self._route}/artifacts").items

    def artifact(self, name: str) -> bytes:
        return self._connection.request("GET", f"{self._route}/artifacts/{quote(name)}").content

    def link(self, name: str = "report.html") -> str:
        """An address at which a browser opens one file without the token, for ten minutes."""
        links = self._connection.document(ArtifactList, "GET", f"{self._route}/artifacts").links
        if name not in links:
            raise DimprobeError(f"Job {self.id} has no artifact {name!r}. It has: {', '.join(links)}.")
        return self._connection.url + links[name][links[name].index(API_PREFIX) :]

    def changes(self) -> list[str]:
        """How this finished rerun differs from the job that it repeats."""
        return self._connection.document(Changes, "GET", f"{self._route}/changes").items

    def download(self, folder: str | os.PathLike[str]) -> Path:
        """Copy every artifact into `folder`, in place of any result that dimprobe wrote there before."""
        names = self.artifacts()

        def fetch(draft: Path) -> None:
            with self._connection.progress() as progress:
                for done, name in enumerate(names):
                    if leaves_its_folder(name):
                        raise ServiceError(f"The server named a file {name!r}, which is outside {folder}.")
                    progress("downloading", done, len(names))
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    (draft / name).write_bytes(self.artifact(name))

        return deliver(folder, fetch)

    def _update(self, method: str, action: str) -> JobStatus:
        self.last_status = self._connection.document(JobStatus, method, self._route + action)
        return self.last_status


def report_status(status: JobStatus, progress: Progress) -> None:
    if status.waiting:
        progress(status.waiting, 0, 0)
    elif unfinished := sum(count for state, count in status.members.items() if not State(state).is_final):
        total = sum(status.members.values())
        progress("running the study's probes", total - unfinished, total)
    else:
        progress(status.stage or status.state, status.progress.done, status.progress.total)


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
        from probing.report.figures.result import draw_comparison  # noqa: PLC0415 (matplotlib)

        draw_comparison(self.results, Path(path).expanduser())


def outcome_of(found: Path | RemoteJob[Any]) -> Any:
    """The outcome of a job or a folder, with each result naming the job that found it."""
    if isinstance(found, Path):
        return read_probe(found) if (stored := read_outcome(found)) is None else stored
    outcome = found.results()
    results = [
        each if each.job_id else each.model_copy(update={"job_id": found.id}) for each in outcome.results
    ]
    return outcome.model_copy(update={"results": results})


def results_of(found: Sequence[Path | RemoteJob[Any]]) -> list[Result]:
    """The results of these jobs and folders. A study holds its members' results, so those are not fetched twice."""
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
        front + curves_page(*shown, leading_curves(results)),
    )


def probe_of(found: Path | RemoteJob[Any]) -> ProbeOutcome:
    return read_probe(found) if isinstance(found, Path) else outcome_of(found)
