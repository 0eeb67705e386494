"""Bringing a study's probes together: means, overlaps, tables, figures and the report."""

from collections.abc import Callable, Sequence
from pathlib import Path

from probing.analysis.aggregates import PERCENTAGES, group_by, mean_at, mean_curve, milestones, steps_to_reach
from probing.analysis.overlap import pairwise_overlaps
from probing.progress import Progress, no_progress
from probing.results import ProbeOutcome
from probing.study.outcome import (
    Omission,
    OverlapFamily,
    SeriesMeans,
    StudyOutcome,
    StudyResult,
    StudySummary,
    skipped_treebanks,
)
from probing.study.report import write_study_files
from probing.study.settings import Member, StudySettings


def summarise_study(
    settings: StudySettings,
    runs: Sequence[ProbeOutcome | str],
    folder: Path,
    read_artifact: Callable[[int, str], bytes],
    progress: Progress = no_progress,
) -> StudyOutcome:
    """Write the study's files into `folder`.

    `runs` has an entry for each of `settings.members()`: its outcome, or why it has none.
    `read_artifact(member, name)` gives one of that member's files, for the scatters in the report.
    """
    outcome = combine_runs(settings, runs)
    write_study_files(outcome, folder, read_artifact, progress)
    return outcome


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
