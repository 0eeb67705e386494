"""A handle on one job of any kind."""

import os
import time
from pathlib import Path
from typing import Generic, TypeVar
from urllib.parse import quote

from probing.errors import DimprobeError
from probing.outcomes.base import Outcome, temporary_files
from probing.progress import Progress
from service.client.connection import Connection, ServiceError
from service.documents import API_PREFIX, ArtifactList, Changes, JobStatus
from tasks.job import State
from tasks.storage.packing import leaves_its_folder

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
        """Copy every artifact into `folder`."""
        root, names = Path(folder).expanduser(), self.artifacts()
        with self._connection.progress() as progress:
            for done, name in enumerate(names):
                if leaves_its_folder(name):
                    raise ServiceError(f"The server named a file {name!r}, which is outside {root}.")
                progress("downloading", done, len(names))
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(self.artifact(name))
        return root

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
