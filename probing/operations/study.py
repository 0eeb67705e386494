"""Running a study's probes, and summing them up."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.operations.probe import probe, resolve, survey_of
from probing.outcomes.comparison import contests
from probing.outcomes.probe import ProbeOutcome
from probing.outcomes.study import StudyOutcome
from probing.pipeline import embed
from probing.probe.estimator import load_estimator
from probing.probe.saved import PROBE_FILE
from probing.progress import in_parts
from probing.stats.aggregates import group_by
from probing.studies.request import StudySettings
from probing.studies.sharing import transfers
from probing.studies.summary import Omission, StudyResult, Transfer, combine_runs

_NO_TRANSFER = (
    "No transfer was scored, since no other dataset has the same attribute on the same model. A file of vectors "
    "counts as a model of its own: nothing shows that two files' dimensions mean the same."
)


def study(request: StudySettings, context: Context) -> StudyOutcome:
    runs = context.member_outcomes() or list(_run_members(request, context))
    failures = [run for run in runs if isinstance(run, DimprobeError)]
    if len(failures) == len(runs):
        raise DimprobeError(
            f"None of the study's {len(runs)} probes succeeded. The first: {failures[0]}",
            field=failures[0].field,
        )
    results, summary = combine_runs(
        request, [str(run) if isinstance(run, DimprobeError) else run for run in runs]
    )
    if not results:
        reasons = dict.fromkeys(each.reason for each in (*summary.failed, *summary.skipped))
        raise DimprobeError(f"The study has no results. {' '.join([*reasons][-5:])}", field="attributes")
    members = {number: run for number, run in enumerate(runs) if isinstance(run, ProbeOutcome)}
    summary = summary.model_copy(update={"contests": contests(results, members)})
    if request.transfer:
        scored = list(_transfers(request, results, members, context))
        targets = {(each.target, each.series) for each in scored}
        alone = [
            Omission(dataset=dataset, series=series, reason=_NO_TRANSFER)
            for dataset, series in dict.fromkeys((each.dataset_name, each.series) for each in results)
            if (dataset, series) not in targets
        ]
        summary = summary.model_copy(update={"transfers": scored, "skipped": summary.skipped + alone})
    return StudyOutcome(settings=request.located(), results=results, summary=summary).with_members(members)


def _run_members(request: StudySettings, context: Context) -> Iterator[ProbeOutcome | DimprobeError]:
    survey, members = survey_of(request, context), request.members()
    for member, part in zip(members, in_parts(context.progress, "members", len(members)), strict=True):
        try:
            yield probe(member, replace(context, progress=part), survey)
        except DimprobeError as error:
            yield error


def _fit_of(result: StudyResult, member: ProbeOutcome) -> Any:
    finding = member.findings.get(result.folder)
    return finding.fit if finding else load_estimator(member.files_of(result) / PROBE_FILE).probe_


def _transfers(
    request: StudySettings, found: list[StudyResult], members: dict[int, ProbeOutcome], context: Context
) -> Iterator[Transfer]:
    """The transfers between every pair of datasets, a target at a time, so that only one's vectors are open."""
    requests, progress = request.members(), context.progress
    peers = group_by(found, lambda each: (each.space, each.attribute, each.seed))

    def sources(target: StudyResult) -> list[StudyResult]:
        return [each for each in peers[target.space, target.attribute, target.seed] if each is not target]

    by_member = group_by(filter(sources, found), lambda each: each.member)
    for done, (member, results) in enumerate(by_member.items()):
        experiment = resolve(requests[member], context)
        wanted = replace(experiment.wanted, shared={each.attribute: each.values for each in results})
        theirs = [
            dimension for target in results for source in sources(target) for dimension in source.dimensions
        ]
        experiment, searches = embed(replace(experiment, wanted=wanted), progress, always_keep=theirs)
        dataset = experiment.dataset
        if (dataset.digest, experiment.encoder.revision) != (results[0].data_hash, results[0].model_revision):
            raise DimprobeError(
                f"{results[0].dataset_name} or {results[0].series} has changed since it was probed. "
                "Run the study again."
            )
        tasks = {task.attribute: task for task in experiment.tasks()}
        features = {search.features.layout.sites[-1].layer: search.features for search in searches}
        for target in results:
            progress("scoring transfer", done, len(by_member))
            task = tasks[target.attribute]
            yield from transfers(
                ((source, _fit_of(source, members[source.member])) for source in sources(target)),
                target,
                features[target.layer].splits(task),
                dataset.group_of(task.test.spans),
                experiment.options,
                experiment.checks.bootstrap,
            )
