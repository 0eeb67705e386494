"""The documents that the API sends and the client reads."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from probing.errors import DimprobeError
from probing.schema.fields import Flag, Name, Settings
from tasks.job import Removed, State
from tasks.storage.inputs import Upload

API_PREFIX = "/api/v1"


class Document(BaseModel):
    """Unknown fields are ignored, so that an older client can read a newer server."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, defer_build=True)


class Problem(Document):
    """An error, as in RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    """The cause and the remedy."""
    field: str | None = None
    """The field, parameter or header at fault."""


class StageProgress(Document):
    done: int
    total: int
    """Units of the current stage. 0 where that is unknown."""


class JobStatus(Document):
    """Where a job stands."""

    id: str
    kind: str
    name: str | None = None
    tags: dict[str, str] = {}
    local: bool = False
    """True if a command ran it in its own process."""
    rerun_of: str | None = None
    """The job that this one repeats."""
    state: State
    stage: str | None
    progress: StageProgress
    """How much of `stage` is done."""
    waiting: str | None
    """Why no worker can take this job, if none can."""
    attempts: int
    """How often a worker has started it, less the times that one handed it back."""
    error: str | None
    error_field: str | None
    """The field of the request that `error` is about."""
    dataset: str | None = None
    dataset_name: str | None = None
    """`dataset`, or the name of the upload that it is the id of."""
    model: str | None
    settings: dict[str, Any]
    """The request, with every default filled in."""
    parent_id: str | None
    """The study of which this job is a member."""
    members: dict[str, int]
    """How many of a study's probes are in each state."""
    worker: str | None
    tracking: Literal["pending", "logged"] | None
    """Whether MLflow has caught up with how the job ended."""
    tracking_error: str | None
    """Why MLflow is behind."""
    experiment_id: str | None
    run_id: str | None
    report_url: str | None = None
    """Where a browser opens the job's report. The link is signed and lasts ten minutes."""
    mlflow_url: str | None
    """The run's page in MLflow."""
    curves_url: str | None = None
    """MLflow's plot of its results' curves, the first 40 of them."""
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class JobPage(Document):
    items: list[JobStatus]
    """Newest first."""
    next_cursor: str | None
    """Send it as `cursor` for the next page. Null on the last."""


class ArtifactList(Document):
    items: list[str]
    links: dict[str, str] = {}
    """For each file, an address on this server that opens without the token for ten minutes."""


class Changes(Document):
    """How a rerun differs from the job that it repeats."""

    rerun_of: str
    items: list[str]
    """Empty if the data, weights, software, dimensions and scores are the same."""


class StoredUpload(Upload):
    """Name it in a request by its `id`."""

    notes: tuple[str, ...] = ()
    """What of an archive was left out."""


class UploadPage(Document):
    items: list[Upload]
    """Newest first."""
    next_cursor: str | None


class DeletionRequest(Settings):
    ids: list[Name] = Field([], max_length=1000)
    """The ids of jobs and uploads. If one cannot go, none does."""
    older_than_days: Annotated[float, Field(ge=0, le=100_000, strict=True)] | None = None
    """In place of `ids`: the jobs that ended, and the uploads that came, longer ago, but for those in use."""
    dry_run: Flag = False
    """Only say what would be deleted."""

    @model_validator(mode="after")
    def _require_one_choice(self) -> Self:
        if bool(self.ids) == (self.older_than_days is not None):
            raise DimprobeError("give ids or an age, and not both", field="ids")
        return self


class Deletion(Document):
    dry_run: bool
    deleted: list[Removed]
    """What was deleted or, in a dry run, would be."""
    kept: dict[str, str]
    """What is old enough, and why it must stay."""


class Health(Document):
    status: Literal["ok"] = "ok"


class PartHealth(Document):
    ok: bool
    detail: str | None


class Readiness(Document):
    ready: bool
    down: list[str]
    """The names of the parts that are not ok."""
    checks: dict[str, PartHealth]
