"""Running a study's probes, and summing them up."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from probing.data.dataset import SPLITS, UNUSED, Dataset, Task, pooled_spans
from probing.data.eligibility import Eligibility, build_tasks
from probing.data.reading import data_of, dataset_of
from probing.encoders.encoder import NO_VECTOR, Encoder
from probing.encoders.reader import target_of
from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.operations.probe import probe, resolve, survey_of
from probing.operations.stored import (
    FittedResult,
    dimensions_in,
    fitted_results,
    probed_encoder,
    selected_features,
)
from probing.outcomes.probe import ProbeOutcome
from probing.outcomes.study import StudyOutcome
from probing.pipeline import embed
from probing.probe.estimator import load_estimator
from probing.probe.examples import Examples
from probing.probe.saved import PROBE_FILE
from probing.progress import Progress, in_parts
from probing.report.rows import Row, estimate_columns
from probing.schema.curves import Curves, Intervals
from probing.schema.probe_request import CorpusSettings
from probing.stats.aggregates import estimate, group_by
from probing.studies.request import StudySettings
from probing.studies.sharing import transfers
from probing.studies.summary import Omission, StudyResult, Transfer, combine_runs
from probing.wording import listing

_RESAMPLES = 1000


def transfer(outcome: ProbeOutcome, request: CorpusSettings, context: Context) -> tuple[list[Row], list[str]]:
    """Each probe's scores on its own dataset, then those on the request's; and notes."""
    results, tables = (
        fitted_results(outcome, request.attributes, (), context),
        context.tables(request.dataset),
    )
    files, tables = ({}, tables) if tables else data_of(request, context.progress)
    dataset = dataset_of(request, files, tables, context.progress)
    encoder, notes = probed_encoder(results[0], context)
    own = [_row(each, each.dataset, each.scored, each.curves, each.intervals) for each in results]
    return [*own, *_transferred(results, encoder, dataset, context.progress)], [*notes, *dataset.warnings]


def _transferred(
    results: Sequence[FittedResult], encoder: Encoder, dataset: Dataset, progress: Progress
) -> Iterator[Row]:
    """Each probe's scores on the dataset's own test split or, if it has none, on all of it.

    `left_out` counts the examples that have no vector, or a value that the probe does not know.
    """
    if dataset.unit != results[0].unit:
        raise DimprobeError(
            f"{dataset.name} labels {dataset.unit}s, and the probe was fitted on {results[0].unit}s.",
            field="data",
        )
    tasks = [_task_for(result, dataset) for result in results]
    tests = [pooled_spans(task.parts) if dataset.test_is_drawn else task.test for task in tasks]
    wanted = dataset.spans.wanting(np.concatenate([test.spans for test in tests]))
    features = selected_features(results, encoder, wanted, progress)
    for result, task, labelled in zip(results, tasks, tests, strict=True):
        test = labelled.take(features.vectors.row_of_span[labelled.spans] != NO_VECTOR)
        dimensions = dimensions_in(features.layout, result, encoder.name)
        points, target = features.read(features.vectors.row_of_span[test.spans], dimensions), target_of(task)
        examples = Examples(points, np.arange(len(points)), test.labels, "test", numbers=test.numbers)
        target.check_test(examples)
        scores = target.score(replace(result.probe.probe_, dimensions=list(range(len(dimensions)))), examples)
        intervals = scores.intervals(dataset.group_of(test.spans), _RESAMPLES, seed=0)
        row = _row(result, dataset.name, len(points), scores.curves(), intervals)
        labels = np.array([task.attribute in each for each in dataset.labels])
        offered = dataset.split != UNUSED if dataset.test_is_drawn else dataset.split == SPLITS.index("test")
        yield row | {"left_out": np.count_nonzero(labels & offered) - len(points)}


def _row(
    result: FittedResult, target: str, examples: int, curves: Curves, intervals: Intervals | None
) -> Row:
    row: Row = {"attribute": result.attribute, "layer": result.layer_label, "source": result.dataset}
    row |= {"target": target, "examples": examples}
    for score in curves.headlines:
        row |= estimate_columns(score.name, estimate(curves, intervals, score.name))
    return row


def _task_for(result: FittedResult, dataset: Dataset) -> Task:
    """The examples that have one of the probe's values, numbered as it numbers them."""
    names = {name for labels in dataset.labels for name in labels}
    attribute = names.pop() if len(names) == 1 else result.attribute
    (task,) = build_tasks(dataset, Eligibility([attribute], min_types=1))
    if task.is_numeric != (result.label_type == "number"):
        raise DimprobeError(
            f"{attribute} of {dataset.name} was not read as the probe's was. Give label_type={result.label_type!r}.",
            field="label_type",
        )
    if task.is_numeric:
        return task
    places = np.array([result.values.index(value) if value in result.values else -1 for value in task.values])
    if np.count_nonzero(places >= 0) < 2:
        raise DimprobeError(
            f"{dataset.name} has the values {listing(task.values, 8)}, and the probe knows "
            f"{listing(result.values, 8)}. At least two must be the same: rename them.",
            field="data",
        )
    parts = (replace(part, labels=places[part.labels]) for part in task.parts)
    return replace(task, values=result.values).with_parts(*(part.take(part.labels >= 0) for part in parts))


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
