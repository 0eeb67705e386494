"""What a study reports. Light: no torch and no matplotlib."""

from typing import Literal

from probing.analysis.overlap import Overlap
from probing.results import Record, Result
from probing.study.settings import StudySettings


class StudyResult(Result):
    """A member's result, and its place in the study."""

    member: int
    """Which of the study's probes found it, counted from 0. `folder` is among that probe's artifacts."""
    treebank_name: str
    series: str
    """The model's name in the study, with the estimator where several are compared."""


class SeriesMeans(Record):
    """One series at one layer, averaged over treebanks and attributes."""

    series: str
    layer: int
    results: int
    zero_lbnmi: int
    """Results whose LBNMI never rose above 0."""
    lbnmi: dict[int, float]
    """By number of dimensions, as are `nmi` and `lba`."""
    nmi: dict[int, float]
    lba: dict[int, float]
    majority_accuracy: float
    dimensions_to_reach: dict[str, int | None]
    """How many dimensions take the mean LBNMI to "50", "90" and "95" per cent of its final value."""
    model_labelled: bool


class OverlapFamily(Record):
    """Every pair of treebanks for one model, layer and attribute."""

    series: str
    layer: int
    attribute: str
    pairs: list[Overlap]


class Omission(Record):
    """Something asked for that has no result."""

    treebank: str
    series: str | None = None
    """None where the whole treebank is concerned."""
    reason: str


class StudySummary(Record):
    means: list[SeriesMeans]
    overlaps: list[OverlapFamily]
    skipped: list[Omission]
    failed: list[Omission]


class StudyOutcome(Record):
    """Everything that one study found."""

    format_version: Literal[1] = 1
    settings: StudySettings
    results: list[StudyResult]
    summary: StudySummary
    run_id: str | None = None
    """The MLflow parent run."""


def skipped_treebanks(located: StudySettings) -> list[Omission]:
    return [
        Omission(treebank=entry.short_name, reason=entry.skip) for entry in located.treebanks if entry.skip
    ]
