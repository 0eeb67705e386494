"""What a study reports: its probes' results, with their means and overlaps."""

from collections.abc import Sequence
from typing import Literal

from pydantic import computed_field

from probing.schema.fields import DatasetRecord, Record
from probing.schema.results import ProbeOutcome, Result
from probing.stats.aggregates import PERCENTAGES, group_by, mean_at, mean_curve, milestones, steps_to_reach
from probing.stats.overlap import Overlap, pairwise_overlaps
from probing.study.study_request import Member, StudySettings


class StudyResult(Result):
    """A member's result, and its place in the study."""

    member: int
    """Which of the study's probes found it, counted from 0. `folder` is among that probe's artifacts."""
    treebank_name: str
    series: str
    """The model's name in the study, with the estimator where several are compared."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def dataset_name(self) -> str:
        """What the study calls the dataset. `treebank_name` is the same."""
        return self.treebank_name


class SeriesMeans(Record):
    """One series at one layer, averaged over datasets and attributes."""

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
    """Every pair of datasets for one model, layer and attribute."""

    series: str
    layer: int
    attribute: str
    pairs: list[Overlap]


class Omission(DatasetRecord):
    """Something asked for that has no result."""

    series: str | None = None
    """None where the whole dataset is concerned."""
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


def combine_runs(settings: StudySettings, runs: Sequence[ProbeOutcome | str]) -> StudyOutcome:
    settings = settings.located()
    results, failed = [], []
    skipped = skipped_treebanks(settings)
    for index, (member, run) in enumerate(zip(settings.named_members(), runs, strict=True)):
        if isinstance(run, str):
            failed.append(Omission(treebank=member.treebank_name, series=member.series, reason=run))
            continue
        place = {"member": index, "treebank_name": member.treebank_name, "series": member.series}
        results += [StudyResult(**dict(result), **place) for result in run.results]
        skipped += [each for each in _absent_attributes(member, run) if each not in skipped]
    summary = StudySummary(means=_means(results), overlaps=_overlaps(results), skipped=skipped, failed=failed)
    return StudyOutcome(settings=settings, results=results, summary=summary)


def _absent_attributes(member: Member, run: ProbeOutcome) -> list[Omission]:
    found = {result.attribute.casefold() for result in run.results}
    need = f"two values with {member.settings.min_types} distinct forms in each split"
    if run.unit != "word":
        need = f"two values with enough distinct {run.unit}s in each split"
    reasons = [
        f"{name} does not have {need}" for name in member.settings.attributes if name.casefold() not in found
    ]
    if not found and not reasons:
        reasons = [f"no attribute has {need}"]
    return [Omission(treebank=member.treebank_name, reason=reason) for reason in reasons]


def _means(results: list[StudyResult]) -> list[SeriesMeans]:
    steps = milestones(results)
    means = []
    for series, layers in group_by(results, lambda result: result.series).items():
        for layer, group in sorted(group_by(layers, lambda result: result.layer).items()):
            curve = mean_curve(group, "lbnmi")
            lbnmi, nmi, lba = (
                {step: mean_at(group, metric, step) for step in steps} for metric in ("lbnmi", "nmi", "lba")
            )
            means.append(
                SeriesMeans(
                    series=series,
                    layer=layer,
                    results=len(group),
                    zero_lbnmi=sum(result.curves.lbnmi[-1] == 0 for result in group),
                    lbnmi=lbnmi,
                    nmi=nmi,
                    lba=lba,
                    majority_accuracy=sum(result.majority_accuracy for result in group) / len(group),
                    dimensions_to_reach={str(share): steps_to_reach(curve, share) for share in PERCENTAGES},
                    model_labelled=any(result.model_labelled for result in group),
                )
            )
    return means


def _overlaps(results: list[StudyResult]) -> list[OverlapFamily]:
    """Only within one actual model: dimension 7 of Turkish fastText has nothing to do with Latin's."""
    families = group_by(results, lambda each: (each.series, each.layer, each.attribute, each.model_revision))
    return [
        OverlapFamily(
            series=series,
            layer=layer,
            attribute=attribute,
            pairs=pairwise_overlaps({result.treebank_name: result for result in family}),
        )
        for (series, layer, attribute, _), family in families.items()
        if len(family) > 1
    ]
