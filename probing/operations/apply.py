"""Applying a stored probe to new text."""

import numpy as np
from numpy.typing import NDArray

from probing.data.inputs import Spans
from probing.encoders.encoder import NO_VECTOR
from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.operations.stored import (
    dimensions_in,
    fitted_results,
    open_probe,
    probed_encoder,
    selected_features,
)
from probing.outcomes.apply import ApplyOutcome
from probing.probe.estimator import answers
from probing.schema.applications import MAX_PREDICTIONS, ApplySettings, Prediction
from probing.schema.fields import Input, Role
from probing.schema.results import Result


def apply(request: ApplySettings, context: Context) -> ApplyOutcome:
    results = fitted_results(open_probe(request.result, context), request.attributes, request.layers, context)
    unit, file = results[0].unit, context.locate(Input("file", request.file, Role.FILE))
    spans = context.inputs(file, unit, request.text_column, results[0].text_column)
    if not len(spans):
        raise DimprobeError("There are no words to predict for. Give some text.", field="file")
    if context.job_id and len(spans) * len(results) > MAX_PREDICTIONS:
        raise DimprobeError(
            f"{len(spans):,} {unit}s and {len(results)} results make more than the {MAX_PREDICTIONS:,} predictions "
            "that a job holds. Choose attributes or layers, split the file, or use probing.load in Python.",
            field="file",
        )
    encoder, notes = probed_encoder(results[0], context, request.model)
    gates = [
        each.model_copy(update={"dimensions": each.presence.dimensions}) if each.presence else None
        for each in results
    ]
    features = selected_features([*results, *filter(None, gates)], encoder, spans, context.progress)
    vectors = features.vectors
    has_vector = vectors.row_of_span != NO_VECTOR
    texts = spans.input_of(np.arange(len(spans)))
    places = np.column_stack([texts, np.arange(len(spans)) - spans.starts[texts]]) + 1

    predictions, shown = [], list(map(spans.preview, range(len(spans))))

    def points_of(result: Result, wanted: NDArray[np.bool_]) -> NDArray[np.floating]:
        return features.read(
            vectors.row_of_span[wanted], dimensions_in(features.layout, result, encoder.name)
        )

    for result, gate in zip(results, gates, strict=True):
        has_value = has_vector.copy()
        if gate and has_vector.any():
            log_proba = result.presence.prefix_log_proba(points_of(gate, has_vector))[-1]
            has_value[has_vector] = log_proba.argmax(1)
        rows = iter(answers(result.probe, points_of(result, has_value)) if has_value.any() else ())
        for (text, position), form, is_read in zip(places.tolist(), shown, has_value, strict=True):
            value, chances = next(rows) if is_read else (None, {})
            predictions.append(
                Prediction(text, position, form, result.attribute, result.layer, value, chances)
            )

    if isinstance(spans, Spans):
        notes += encoder.doubts(spans.written or (), "To read them as special, probe with --special-tokens.")
    notes += vectors.notes
    if missing := np.count_nonzero(~has_vector):
        notes.append(f"{unit.title()}s with no prediction ({vectors.coverage.missing_reason}): {missing:,}.")
    return ApplyOutcome(settings=request, predictions=predictions, unit=unit, notes=notes)
