"""The name and tags that a job of any kind may be given. They are no part of its settings."""

from typing import Annotated, Any

from pydantic import Field, StringConstraints, field_validator

from probing.errors import DimprobeError
from probing.schema.fields import Name, Settings, parse_settings
from tasks.job import Job

TagName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$", max_length=100)]
# What dimprobe itself sets on runs, besides those that start with `dimprobe.`.
_OWN_TAGS = {
    "attribute", "data_hash", "dataset", "dimension_names", "encoder_revision", "estimator", "language", "layer",
    "method", "model", "model_labelled", "model_revision", "notes", "position", "site", "treebank", "warnings",
}  # fmt: skip


class Filing(Settings):
    name: Name | None = None
    """What lists and MLflow call the job."""
    tags: dict[TagName, Name] = Field({}, max_length=50)
    """To find it by, here and in MLflow. A tag's name has letters, digits, `_`, `-` and `.`."""

    @field_validator("tags")
    @classmethod
    def _refuse_own_tags(cls, tags: dict[str, str]) -> dict[str, str]:
        for name in tags:
            if name in _OWN_TAGS or name.startswith(("mlflow.", "dimprobe.")):
                raise DimprobeError(f"dimprobe sets the tag {name} itself; choose another name")
        return tags


UNFILED = Filing()


def split_filing(request: Any) -> tuple[Filing, Any]:
    """A request's name and tags, and the rest of it."""
    if not isinstance(request, dict):
        return UNFILED, request
    rest = dict(request)
    filed = {name: rest.pop(name) for name in Filing.model_fields if name in rest}
    return parse_settings(Filing, filed), rest


def filing_of(job: Job) -> Filing:
    """A member's name is its study's doing."""
    return Filing(name=None if job.parent_id else job.name, tags=job.tags)
