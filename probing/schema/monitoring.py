"""The request to watch texts with a stored probe, and its results."""

from typing import Annotated

from pydantic import Field

from probing.schema.edits import Toward
from probing.schema.fields import (
    DatasetLocation,
    Device,
    FileLocation,
    Interval,
    ModelLocation,
    OfOneResult,
    Record,
    ResultLocation,
    TextColumn,
    last_part,
)

MAX_WATCHED_TEXTS = 100_000


class CalibrationSettings(OfOneResult):
    """What a monitor watches for, and how often it may be wrong."""

    result: ResultLocation
    """A probe's job id, or the folder of its files, or of one of its results."""
    value: Toward
    """The value to watch for. For a numeric label, 'high' or 'low'."""
    calibration: FileLocation
    """Ordinary texts, as long as those to be watched, on which to set the threshold."""
    false_positive_rate: Annotated[float, Field(gt=0, lt=1, strict=True)] = 0.01
    """The share of ordinary texts that may be flagged."""
    dataset: DatasetLocation | None = None
    """Where the probed dataset is now. Default: as its request names it."""
    model: ModelLocation | None = None
    """Where the probed model is now. Default: as the result names it."""
    device: Device = "auto"
    """Where to compute. 'auto' takes a GPU where there is one."""


class MonitorSettings(CalibrationSettings):
    """Flag the texts in which a stored probe's value occurs anywhere, at a set rate of false alarms."""

    texts: FileLocation
    """One text on each line, or a table of texts or conversations. With labels, recall is measured."""
    text_column: TextColumn = None
    """A table's column of texts. Default: the obvious one."""

    def title(self) -> str:
        return f"monitor · {self.value} · {last_part(self.texts)}"


class WatchedText(Record):
    score: float
    """That of its highest window."""
    flagged: bool
    peak: tuple[int, int]
    """That window's first character, and the one after its last."""
    passage: str
    label: bool | None = None
    """Whether it is labelled as having the value."""


class FlaggedPassage(Record):
    """A flagged text around its peak, for the report."""

    text: int
    """Counted from 1."""
    tokens: list[str]
    scores: list[float]
    """What each sub-token adds."""
    peak: tuple[int, int]
    """A slice of `tokens`."""
    fired: dict[str, float]
    """The dimensions that add most to the peak's score, and how much."""


class Detection(Record):
    """How one scorer does on labelled texts, at its own threshold from the calibration."""

    recall: float
    recall_interval: Interval | None
    false_positive_rate: float
    false_positive_interval: Interval | None
    auroc: float
    roc: list[tuple[float, float]]
    """Each point's false-positive rate and recall."""
