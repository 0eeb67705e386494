"""The requests to watch texts with a stored probe, to score one on other data, and to label by a model's answers."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from probing.errors import DimprobeError
from probing.schema.edits import Toward
from probing.schema.fields import (
    Count,
    DatasetLocation,
    Device,
    FileLocation,
    Interval,
    ModelLocation,
    Name,
    OfOneResult,
    Record,
    ResultLocation,
    Seed,
    Settings,
    TextColumn,
    last_part,
)
from probing.schema.probe_request import CorpusSettings, Precision, TemplateOptions

MAX_WATCHED_TEXTS = 100_000
MAX_QUESTIONS = 20_000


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


class TransferSettings(CorpusSettings):
    """Score a stored probe, unchanged, on a second labelled dataset, beside both baselines."""

    result: ResultLocation
    """A probe's job id, or the folder of its files, or of one of its results."""
    model: ModelLocation | None = None
    """Where the probed model is now. Default: as the result names it."""
    device: Device = "auto"
    """Where to compute. 'auto' takes a GPU where there is one."""

    def title(self) -> str:
        return f"transfer · {last_part(self.result)} → {last_part(self.dataset)}"


class AnswerSettings(Settings):
    """Put questions to a model, and label each by what it answers."""

    questions: DatasetLocation
    """A table of questions or conversations, or one question on each line."""
    model: ModelLocation
    """A causal Hugging Face model. If it has a chat template, each question is the user's turn."""
    text_column: Name | None = None
    """The column of questions. Default: the obvious one."""
    answer_column: Name | None = None
    """The column of accepted answers: one, a list, or several parted by |. The labels are then right and wrong."""
    judge: ModelLocation | None = None
    """Instead, a Hugging Face text classifier, whose label for the reply is the question's."""
    samples: Annotated[Count, Field(le=100)] = 3
    """Replies to each question. One whose replies get different labels is left out."""
    temperature: Annotated[float, Field(ge=0, le=10, strict=True)] | None = None
    """0 is greedy. Default: 0 for one sample, and 0.5 for several."""
    max_new_tokens: Annotated[Count, Field(le=1024)] = 24
    """The longest that a reply may be."""
    template_options: TemplateOptions = Field({}, max_length=20)
    """Options of the chat template, such as enable_thinking."""
    batch_size: Annotated[Count, Field(le=4096)] = 64
    """Replies made at once."""
    seed: Seed = 0
    """Seed of sampling."""
    precision: Precision = "auto"
    """The model's weights and arithmetic."""
    device: Device = "auto"
    """Where to compute. 'auto' takes a GPU where there is one."""

    def title(self) -> str:
        return f"answers · {last_part(self.questions)} · {last_part(self.model)}"

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if bool(self.answer_column) == bool(self.judge):
            raise DimprobeError("give either --answer-column or --judge", field="answer_column")
        if self.temperature == 0 and self.samples > 1:
            raise DimprobeError("greedy samples are all alike; raise the temperature", field="samples")
        return self
