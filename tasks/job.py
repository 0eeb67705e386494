"""A job as the table holds it, and what can go wrong in asking for one."""

import errno
import re
import shutil
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from probing.errors import DimprobeError
from tasks.pages import curves_page, run_page

MAX_ATTEMPTS = 3
QUEUES = ("gpu", "cpu")
ID_PREFIX = re.compile(r"[0-9a-f]{4,31}")


class State(StrEnum):
    QUEUED = "queued"
    """Waiting for a worker."""
    RUNNING = "running"
    """A worker holds its lease; or it is a study, and one of its members has started."""
    SUCCEEDED = "succeeded"
    """Its result is stored."""
    FAILED = "failed"
    """It raised an error, ran out of memory or time, or lost three workers."""
    CANCELLED = "cancelled"
    """A user stopped it."""

    @property
    def is_final(self) -> bool:
        return self not in (State.QUEUED, State.RUNNING)


@dataclass(frozen=True)
class Job:
    id: str
    kind: str
    parent_id: str | None
    """The study of which this job is a member."""
    name: str | None
    tags: dict[str, str]
    rerun_of: str | None
    """The job that this one repeats."""
    local: bool
    """Run by a command, not by a worker. It may read any path and load pickles, so no worker may take it."""
    workdir: str | None
    """Where a local job's relative paths start."""
    settings: dict[str, Any]
    """The request as JSON, with every default filled in."""
    dataset: str | None
    model: str | None
    device: str
    """`cpu`, `cuda`, or `auto` for a job that prefers a GPU and can do without."""
    time_limit: float

    state: State
    stage: str | None
    done: int
    total: int
    """`done` of `total` units of the stage."""
    attempts: int
    """Times that a worker started it, less those it handed back."""
    error: str | None
    error_field: str | None

    ready: bool
    """True while it waits for nothing but a worker."""
    queue: str | None
    """The queue to which the job's last message went."""
    worker: str | None
    snapshot: str | None
    """The name of the folder of its latest files: a checkpoint or, once it has succeeded, its artifacts."""

    logged: bool
    tracking_error: str | None
    """Why MLflow is behind, if the last try to reach it failed."""
    experiment_id: str | None
    run_id: str | None
    result_runs: list[str]
    """The runs of its first results, as many as one link shows."""
    lead_curve: str
    """The metrics that its results lead with, between commas."""

    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @property
    def tracking(self) -> Literal["pending", "logged"] | None:
        """Whether MLflow has caught up with how the job ended. None until it ends."""
        if not self.state.is_final:
            return None
        return "logged" if self.logged else "pending"

    def mlflow_link(self, mlflow_url: str | None) -> str | None:
        if not (mlflow_url and self.experiment_id and self.run_id):
            return None
        return f"{mlflow_url.rstrip('/')}/{run_page(self.experiment_id, self.run_id)}"

    def curves_link(self, mlflow_url: str | None) -> str | None:
        if not (mlflow_url and self.experiment_id and self.result_runs):
            return None
        page = curves_page([self.experiment_id], self.result_runs, self.lead_curve.split(","))
        return f"{mlflow_url.rstrip('/')}/{page}"


@dataclass(frozen=True)
class NewJob:
    """The columns of a `Job` that its request decides."""

    kind: str
    settings: dict[str, Any]
    dataset: str | None
    model: str | None
    device: str
    time_limit: float
    name: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    rerun_of: str | None = None
    local: bool = False
    workdir: str | None = None


@dataclass(frozen=True)
class Removed:
    id: str
    kind: str
    """A job's kind, or `upload`."""
    name: str | None
    size: int
    """The size of the files, in bytes. MLflow's copies are not counted."""


def is_job_id(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{32}", text) is not None


def stands_for_job(text: str) -> bool:
    """Whether a user means a job by this: its id, or the start of one unless a file here has that name."""
    return is_job_id(text) or (ID_PREFIX.fullmatch(text) is not None and not Path(text).exists())


class NotFoundError(DimprobeError):
    """No such job, upload or artifact."""


class WrongStateError(DimprobeError):
    """The job's state does not allow this."""


class QueueFullError(DimprobeError):
    """Too many jobs are waiting already."""


class KeyReusedError(DimprobeError):
    """The idempotency key came before with another request."""


class LeaseLostError(DimprobeError):
    """The job was cancelled or given to another worker, so this one may no longer write."""

    def __init__(self, job_id: str) -> None:
        super().__init__(
            f"This lease on job {job_id} has ended: it was cancelled or given to another worker."
        )


_FULL = (errno.ENOSPC, errno.EDQUOT)


def is_disk_full(error: BaseException | None) -> bool:
    """Whether a full disk is behind this error, whatever was made of it on the way."""
    if error is None:
        return False
    from_system = isinstance(error, OSError) and error.errno in _FULL
    # `shutil.copytree` gathers its files' errors as text.
    from_copying = isinstance(error, shutil.Error) and any(f"[Errno {code}]" in str(error) for code in _FULL)
    from_sqlite = getattr(error, "sqlite_errorname", None) == "SQLITE_FULL"
    return from_system or from_copying or from_sqlite or is_disk_full(error.__cause__ or error.__context__)
