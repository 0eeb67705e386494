"""The documents that the API sends and the client reads."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from tasks.job import State
from tasks.storage.uploads import Upload

API_PREFIX = "/api/v1"


class Document(BaseModel):
    """Unknown fields are ignored, so that an older client can read a newer server."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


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
    state: State
    stage: str | None
    progress: StageProgress
    waiting: str | None
    """Why no worker can take this job, if none can."""
    attempts: int
    error: str | None
    error_field: str | None
    """The field of the request that `error` is about."""
    dataset: str | None = None
    dataset_name: str | None = None
    """`dataset`, or the name of the upload that it is the id of."""
    treebank: str | None
    treebank_name: str | None
    """This and `treebank` are the same as the two before."""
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
    mlflow_url: str | None
    """The run's page in MLflow."""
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


class StoredUpload(Upload):
    """Name it in a request by its `id`."""

    notes: tuple[str, ...] = ()
    """What of an archive was left out."""


class UploadPage(Document):
    items: list[Upload]
    """Newest first."""
    next_cursor: str | None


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
