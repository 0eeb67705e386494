"""The one exception that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager

REPLACED = {
    "treebank": "dataset",
    "treebanks": "datasets",
    "weights_type": "precision",
    "intervene": "`dimprobe ablate`",
}
"""Options that were removed, and what to give instead."""


class DimprobeError(ValueError):
    """A problem the user can fix. The message names the cause, the place and the remedy.

    `field` is the request field at fault, where there is one.
    """

    def __init__(self, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


def dataset_error(message: str) -> DimprobeError:
    return DimprobeError(message, field="dataset")


@contextmanager
def blaming(field: str, instead_of: tuple[str | None, ...] = ("dataset",)) -> Iterator[None]:
    """Make the errors of code that probes share name this request's field."""
    try:
        yield
    except DimprobeError as error:
        error.field = field if error.field in instead_of else error.field
        raise


def first_line(error: Exception) -> str:
    """A library's error, short enough to stand inside one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
