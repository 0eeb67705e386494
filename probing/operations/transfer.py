"""Fitted probes, unchanged, on the labelled examples of another dataset."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from probing.checks.rounds import pooled_spans
from probing.data.dataset import SPLITS, UNUSED, Dataset, Task
from probing.data.eligibility import Eligibility, build_tasks
from probing.data.sources import find_files
from probing.encoders.encoder import NO_VECTOR, Encoder
from probing.encoders.features import target_of
from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.operations.corpus import dataset_of
from probing.operations.stored import (
    FittedResult,
    dimensions_in,
    fitted_results,
    probed_encoder,
    selected_features,
)
from probing.outcomes.probe import ProbeOutcome
from probing.probe.examples import Examples
from probing.progress import Progress
from probing.report.rows import Row, estimate_columns
from probing.schema.curves import Curves, Intervals
from probing.schema.probe_request import CorpusSettings
from probing.stats.replicates import estimate
from probing.wording import listing

_RESAMPLES = 1000


def transfer(outcome: ProbeOutcome, request: CorpusSettings, context: Context) -> tuple[list[Row], list[str]]:
    """Each probe's scores on its own dataset, then those on the request's; and notes."""
    results, tables = (
        fitted_results(outcome, request.attributes, (), context),
        context.tables(request.dataset),
    )
    files = (
        {} if tables else find_files(request.dataset, request.dev_file, request.test_file, context.progress)
    )
    dataset = dataset_of(request, files, tables, context.progress)
    encoder, notes = probed_encoder(results[0], context)
    own = [_row(each, each.dataset, each.scored, each.curves, each.intervals) for each in results]
    return [*own, *_transferred(results, encoder, dataset, context.progress)], [*notes, *dataset.warnings]


def _transferred(
    results: Sequence[FittedResult], encoder: Encoder, dataset: Dataset, progress: Progress
) -> Iterator[Row]:
    """On the dataset's own test split or, if it has none, on all of it.

    `left_out` counts the examples there that have no vector, or a value that the probe does not know.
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
