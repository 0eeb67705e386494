"""Scoring a stored probe, unchanged, on a second labelled dataset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from probing.checks.surface import surface_splits
from probing.data.dataset import SPLITS, UNUSED, Dataset, LabelledSpans, Task, pooled_spans
from probing.data.eligibility import Eligibility, build_tasks
from probing.data.reading import dataset_of
from probing.encoders.encoder import NO_VECTOR, Encoder
from probing.encoders.reader import target_of
from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.operations.stored import (
    FittedResult,
    dimensions_in,
    fitted_results,
    open_probe,
    probed_encoder,
    probed_task,
    selected_features,
)
from probing.outcomes.transfer import TransferOutcome
from probing.probe.classes.target import ClassScores
from probing.probe.estimator import answers
from probing.probe.examples import Examples
from probing.probe.linear import LinearProbe
from probing.probe.numbers.fitting import NumberScores
from probing.progress import Progress
from probing.report.rows import Row, estimate_columns
from probing.schema.applications import TransferSettings
from probing.schema.curves import Curves, Intervals
from probing.stats.aggregates import estimate
from probing.stats.scores import Scores
from probing.wording import listing

_RESAMPLES = 1000
_HOW_LABELLED = {"label_schema", "label_type", "attributes", "pos", "entities", "spans"}


@dataclass(frozen=True)
class _Scored:
    """One probe on the second dataset."""

    result: FittedResult
    task: Task
    test: LabelledSpans
    points: NDArray[np.floating]  # (examples, the probe's dimensions)
    row: Row


def transfer(request: TransferSettings, context: Context) -> TransferOutcome:
    stored = open_probe(request.result, context)
    # The second dataset's labels are read as the first one's were, unless the request says otherwise.
    inherited = _HOW_LABELLED - {
        name for name, value in request if value != type(request).model_fields[name].default
    }
    asked = request.model_copy(update={name: getattr(stored.settings, name) for name in inherited})
    results = fitted_results(stored, asked.attributes, (), context)
    located = asked.with_inputs(context.locate)
    encoder, notes = probed_encoder(results[0], context, request.model)
    files, tables = context.data_of(located)
    dataset = dataset_of(located, files, tables, context.progress, lambda: results[0].medium == "text")
    dataset = replace(dataset, name=context.upload_name(request.dataset) or dataset.name)

    rows: list[Row] = []
    examples: list[Row] = []
    for scored in _scored(results, encoder, dataset, context.progress):
        baselines = _dense_baseline(scored, encoder, dataset, context.progress)
        try:
            baselines |= _text_baseline(
                scored, dataset, *probed_task(scored.result, stored.settings, encoder, None, context)
            )
        except DimprobeError as error:
            notes.append(
                f"The text baseline has nothing to learn from. {error}".replace(" Give it as --dataset.", "")
            )
        rows.append(scored.row | baselines)
        examples += _example_rows(scored, dataset)
    own = [
        _row(each, each.dataset, each.scored, each.curves, each.intervals) | _own_baselines(each)
        for each in results
    ]
    return TransferOutcome(
        settings=request,
        dataset=dataset.name,
        model=results[0].model_name,
        medium=results[0].medium,
        own=own,
        results=rows,
        examples=examples,
        notes=[*dict.fromkeys(notes), *dataset.warnings],
    )


def _scored(
    results: Sequence[FittedResult], encoder: Encoder, dataset: Dataset, progress: Progress
) -> Iterator[_Scored]:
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
        left_out = int(np.count_nonzero(labels & offered)) - len(points)
        yield _Scored(result, task, test, points, row | {"left_out": left_out})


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


def _own_baselines(result: FittedResult) -> Row:
    score = result.curves.by_rank.name
    return {f"{name}_{score}": each.scores.get(score) for name, each in result.baselines.items()}


def _ranked(name: str, scores: Scores, scored: _Scored, dataset: Dataset) -> Row:
    """A baseline's AUROC or Spearman's ρ. Neither needs a calibration, which would not transfer."""
    curves = scores.curves()
    intervals = scores.intervals(dataset.group_of(scored.test.spans), _RESAMPLES, seed=0)
    return estimate_columns(f"{name}_{curves.by_rank.name}", estimate(curves, intervals, curves.by_rank.name))


def _dense_baseline(scored: _Scored, encoder: Encoder, dataset: Dataset, progress: Progress) -> Row:
    if not (direction := scored.result.dense_direction):
        return {}
    whole, test = scored.result.model_copy(update={"dimensions": direction.dimensions.tolist()}), scored.test
    features = selected_features([whole], encoder, dataset.spans.wanting(test.spans), progress)
    points = features.read(
        features.vectors.row_of_span[test.spans], dimensions_in(features.layout, whole, encoder.name)
    )
    outputs = points @ direction.weights + direction.intercepts
    if test.numbers is None:
        return _ranked(
            "dense", ClassScores.of(log_softmax(outputs, axis=1)[None], test.labels), scored, dataset
        )
    return _ranked(
        "dense", NumberScores(test.labels, test.numbers, outputs.T, np.zeros_like(outputs.T)), scored, dataset
    )


def _text_baseline(scored: _Scored, dataset: Dataset, first: Dataset, task: Task) -> Row:
    test = replace(scored.test, spans=scored.test.spans + len(first.spans))
    splits = surface_splits(target_of(task), replace(task, test=test), first.spans, dataset.spans)
    return _ranked("text", LinearProbe.fit(splits, standardise=False).score(splits.test), scored, dataset)


def _example_rows(scored: _Scored, dataset: Dataset) -> Iterator[Row]:
    result, test = scored.result, scored.test
    found = zip(
        test.spans.tolist(), scored.task.written(test), answers(result.probe, scored.points), strict=True
    )
    for span, label, (predicted, chances) in found:
        row: Row = {"attribute": result.attribute, "layer": result.layer_label, "example": span + 1}
        row |= {"text": dataset.spans.preview(span), "label": label, "predicted": predicted}
        yield row | {f"p_{value}": chance for value, chance in chances.items()}
