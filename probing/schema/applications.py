"""The requests to apply a stored probe to new text, and to score it on other labelled data."""

from dataclasses import dataclass

from pydantic import Field

from probing.schema.fields import (
    Device,
    FileLocation,
    Index,
    ModelLocation,
    Name,
    ResultLocation,
    Settings,
    TextColumn,
    last_part,
)
from probing.schema.probe_request import CorpusSettings

MAX_PREDICTIONS = 500_000
"""The most predictions that one job may make, since its outcome is one document."""


class ApplySettings(Settings):
    """Predict the values of new words, spans or texts with a stored probe."""

    result: ResultLocation
    """A probe's job id, or the folder of its files, or of one of its results."""
    file: FileLocation
    """CoNLL-U, a table, or one text on each line: a file or an upload's id."""
    text_column: TextColumn = None
    """A table's column of texts. Default: the one with the probed column's heading, or the obvious one."""
    attributes: list[Name] = Field([], max_length=200)
    """Use only the results for these attributes. Default: all."""
    layers: list[Index] = Field([], max_length=200)
    """Use only the results at these layers. Default: all."""
    model: ModelLocation | None = None
    """Where the probed model is now, or precomputed vectors of the new text. Default: as the result names it."""
    device: Device = "auto"
    """Where to compute. 'auto' takes a GPU where there is one."""

    def title(self) -> str:
        return f"predictions · {last_part(self.file)}"


@dataclass(frozen=True)
class Prediction:
    """What one result's probe makes of one word."""

    text: int
    position: int
    """The word's place in its text. Both count from 1."""
    word: str
    """Or the span, or the whole text."""
    attribute: str
    layer: int
    value: str | float | None
    """The most probable one, or the expected number. None for a word that lacks the attribute, or has no vector."""
    probabilities: dict[str, float]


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
