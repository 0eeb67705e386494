"""Fitting a monitor from a stored probe, setting its threshold, and watching texts or a model with it."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import ks_2samp
from sklearn.metrics import roc_auc_score, roc_curve

from probing.data.inputs import Spans
from probing.data.tables.formats import Tables
from probing.data.tables.layouts import JOINED
from probing.data.tables.roles import Choices, TextColumns
from probing.data.tables.table import LABEL_HEADINGS, as_text, heading_key
from probing.data.values import value_key
from probing.edit.directions import place_of_value
from probing.edit.scanning import Scanner, lens_on
from probing.edit.watching import LiveScores, watching
from probing.edit.windows import (
    Rows,
    Scorer,
    TrainingSet,
    TrainingTokens,
    conformal_threshold,
    fewest_for,
    spelling_rows,
)
from probing.encoders.encoder import Encoder, Layout, Site
from probing.encoders.hf.transformer import Transformer
from probing.encoders.naming import parse_source
from probing.errors import DimprobeError, blaming
from probing.operations.context import Context
from probing.operations.stored import (
    FittedResult,
    one_result,
    open_probe,
    probed_encoder,
    probed_sites,
    sample_of_probe,
    stored_sites,
)
from probing.outcomes.monitor import Monitor, MonitorOutcome
from probing.progress import Progress, progress_bar
from probing.schema.fields import IN_MEMORY, Input, Role, last_part
from probing.schema.monitoring import (
    MAX_WATCHED_TEXTS,
    CalibrationSettings,
    Detection,
    MonitorSettings,
    WatchedText,
)
from probing.stats.intervals import Floats, share_interval

_MOST_CANDIDATES, _SPREAD_TOKENS = 16_384, 4000
# Scores are unlike the calibration's if a Kolmogorov–Smirnov test rejects at this level, with this large a gap.
_UNLIKE_BY_CHANCE, _UNLIKE = 0.001, 0.15
_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


@dataclass(frozen=True)
class _Fit:
    monitor: Monitor
    scanner: Scanner
    calibration: dict[str, Floats]
    """Each scorer's score of each calibration text."""
    notes: list[str]


def fit_monitor(request: CalibrationSettings, context: Context) -> Monitor:
    return _fit(request, context).monitor


def _fit(
    request: CalibrationSettings,
    context: Context,
    watched: Spans | None = None,
    heading: str | None = None,
    *,
    with_baselines: bool = False,
) -> _Fit:
    """`watched` are the texts that the calibration must be like, and `heading` is that of their column."""
    stored, progress = open_probe(request.result, context), context.progress
    result = one_result(stored, request, context)
    encoder, notes = _text_encoder(result, request, context)
    value = place_of_value(request.value, result, "value")
    name = result.values[value] if result.values else request.value.casefold()
    ordinary, dropped = _calibration_texts(request, name, heading or result.text_column, context)
    if watched and bool(ordinary.conversations) != bool(watched.conversations):
        raise DimprobeError(
            "Only one of the calibration and the texts holds conversations. Give the same kind.",
            field="calibration",
        )
    sample, doubts = sample_of_probe(result, stored.settings, encoder, request.dataset, context)
    layout = Layout.at(probed_sites([result], encoder), result.widths, encoder.namer)
    training = TrainingSet.of(sample, value % len(result.strata), result.text_format.template is not None)

    reader = encoder.reading_corpus(ordinary)
    dimensions, scanner = _trained(result, training, layout, encoder, reader, with_baselines, progress)
    calibration = scanner.scores(ordinary, progress)
    monitor = Monitor(
        **result.model_dump(include={"attribute", "model_revision", "start_token", "site"}),
        dimensions=dimensions,
        dimension_names=layout.names(dimensions),
        value=name,
        model=request.model or context.substitute or result.model,
        text_format=reader.text_format,
        sae=result.sae and result.sae.name,
        layer_widths=result.widths,
        weights=scanner.scorers["monitor"].weights.tolist(),
        offset=scanner.scorers["monitor"].offset,
        window=scanner.window,
        special_tokens=scanner.lens.special_tokens,
        threshold=conformal_threshold(calibration["monitor"], request.false_positive_rate),
        false_positive_rate=request.false_positive_rate,
        calibration_texts=len(ordinary),
    )
    return _Fit(monitor, scanner, calibration, [*notes, *doubts, *dropped])


def _text_encoder(
    result: FittedResult, request: CalibrationSettings, context: Context
) -> tuple[Transformer, list[str]]:
    if result.medium != "text":
        raise DimprobeError(
            f"A monitor watches text, and this probe is of {result.medium}. Use `apply`.", field="result"
        )
    encoder, notes = probed_encoder(result, context, request.model)
    if not isinstance(encoder, Transformer):
        raise DimprobeError(
            f"A monitor reads sub-tokens, and {encoder.name} has none. Probe a Hugging Face model.",
            field="result",
        )
    return encoder, notes


def _trained(
    result: FittedResult,
    training: TrainingSet,
    layout: Layout,
    encoder: Transformer,
    reader: Transformer,
    with_baselines: bool,
    progress: Progress,
) -> tuple[list[int], Scanner]:
    """The monitor's dimensions, strongest first, and its scanner. `reader` is the encoder for the new texts."""
    candidates = _candidates(result)
    readers: dict[str, Rows] = {"dense": lambda trace, _: trace.activations}
    if with_baselines:
        readers["text"] = spelling_rows()
    tokens = TrainingTokens.read(training, lens_on(encoder, layout, candidates, progress), readers, progress)
    longest = training.usual_length(encoder.tokenizer())
    fitted, window = tokens.fit_with_window("dense", longest, len(result.dimensions))
    strengths = abs(fitted.weights) * tokens.rows["dense"][:_SPREAD_TOKENS].std(0)
    places = np.argsort(-strengths)[: np.count_nonzero(fitted.weights)]
    dimensions = [candidates[place] for place in places]
    scorers = {"monitor": Scorer(fitted.weights[places], fitted.offset)}
    if not with_baselines:
        lens = lens_on(reader, layout, dimensions, progress)
        return dimensions, Scanner(lens, {"monitor": readers["dense"]}, scorers, window)
    scorers |= {name: tokens.fit(name, window)[0] for name in readers}
    readers = {"monitor": lambda trace, _: trace.activations[:, places], **readers}
    return dimensions, Scanner(lens_on(reader, layout, candidates, progress), readers, scorers, window)


def _candidates(result: FittedResult) -> list[int]:
    """What the monitor selects from, and the dense probe reads: what the result's dense baseline did, or a sample.

    The probe's dimensions alone may not do, since they were selected for their means over whole examples.
    """
    searched = result.dense_direction.dimensions if result.dense_direction else np.arange(result.width)
    sample = np.random.default_rng(0).permutation(searched)[:_MOST_CANDIDATES]
    return np.union1d(result.dimensions, sample).tolist()


def _calibration_texts(
    request: CalibrationSettings, value: str, heading: str | None, context: Context
) -> tuple[Spans, list[str]]:
    """The ordinary texts, without any that are blank or labelled as having the value; and a note of those."""
    spans, labels = _labelled_texts(request.calibration, None, heading, value, "calibration", context)
    kept = [
        text for text, label in zip(spans.texts(), labels, strict=True) if not label and str(text).strip()
    ]
    if len(kept) < (fewest := fewest_for(request.false_positive_rate)):
        raise DimprobeError(
            f"A false-positive rate of {request.false_positive_rate:g} needs {fewest:,} ordinary texts, and there are "
            f"{len(kept):,}. Give more, or raise --false-positive-rate.",
            field="calibration",
        )
    note = f"Calibration texts left out, as blank or labelled {value}: {len(spans) - len(kept):,}."
    return Spans.of_whole_texts(kept), [note] if len(kept) < len(spans) else []


def _labelled_texts(
    location: str, column: TextColumns, usual: str | None, value: str, field: str, context: Context
) -> tuple[Spans, list[bool | None]]:
    """A file's texts in its own order, and for each whether it has the value, if a column of labels says so."""
    with blaming(field, ("file", "dataset", None)):
        path = context.locate(Input(field, location, Role.FILE))
        spans, tables = context.texts(path, "text", column, usual), context.tables_of(path)
    if len(spans) > MAX_WATCHED_TEXTS or not len(spans):
        raise DimprobeError(f"There are {len(spans):,} texts. Give 1 to {MAX_WATCHED_TEXTS:,}.", field=field)
    for heading, cells in _short_columns(tables, len(spans)):
        if value_key(value) in cells:
            return spans, [cell == value_key(value) if cell else None for cell in cells]
        if heading_key(heading) in {*LABEL_HEADINGS, heading_key(value)} and {*cells} <= {*_TRUTHS, ""}:
            return spans, list(map(_TRUTHS.get, cells))
    return spans, [None] * len(spans)


def _short_columns(tables: Tables, count: int) -> Iterator[tuple[str, list[str]]]:
    """The columns that could be labels, as keys of values. Those with the heading of a label come first."""
    parts = [table.columns for own in tables.values() for table in own]
    for heading in sorted(
        parts[0] if parts else (), key=lambda each: heading_key(each) not in LABEL_HEADINGS
    ):
        cells = [value_key(as_text(cell)) for columns in parts for cell in columns.get(heading, ())]
        if len(cells) == count and len(set(cells)) <= max(2, count // 2):
            yield heading, cells


def monitor(request: MonitorSettings, context: Context) -> MonitorOutcome:
    spans, labels = _labelled_texts(request.texts, request.text_column, None, request.value, "texts", context)
    is_labelled = {True, False} <= set(labels)
    heading = JOINED.join(Choices(request.text_column).text_columns)
    fit = _fit(request, context, spans, heading, with_baselines=is_labelled)
    texts, passages, scores = fit.scanner.verdicts(fit.monitor, spans, context.progress)
    known = np.array([label is not None for label in labels])
    truths = np.array([bool(label) for label in labels])
    detection = {
        name: _detection(
            own[known], truths[known], conformal_threshold(fit.calibration[name], request.false_positive_rate)
        )
        for name, own in scores.items()
        if is_labelled
    }
    return MonitorOutcome(
        settings=request,
        dataset=context.upload_name(request.texts) or last_part(request.texts),
        model=fit.monitor.model,
        monitor=fit.monitor,
        threshold=fit.monitor.threshold,
        texts=[text.model_copy(update={"label": label}) for text, label in zip(texts, labels, strict=True)],
        passages=passages,
        detection=detection,
        warnings=list(_unlike(scores["monitor"][~truths], fit, is_labelled)),
        notes=fit.notes,
    )


def _detection(scores: Floats, truths: NDArray[np.bool_], threshold: float) -> Detection:
    own, ordinary = ((scores[side] > threshold).astype(float)[:, None] for side in (truths, ~truths))
    false_positives, recalls, _ = roc_curve(truths, scores)
    return Detection(
        recall=own.mean(),
        recall_interval=share_interval(own),
        false_positive_rate=ordinary.mean(),
        false_positive_interval=share_interval(ordinary),
        auroc=roc_auc_score(truths, scores),
        roc=list(zip(false_positives.round(5), recalls.round(5), strict=True)),
    )


def _unlike(scores: Floats, fit: _Fit, is_labelled: bool) -> Iterator[str]:
    """A warning if the ordinary texts score unlike the calibration, which voids the promised rate."""
    unflagged = scores[scores <= fit.monitor.threshold]
    if not is_labelled and 2 * len(unflagged) > len(scores):
        scores = unflagged  # The few that are flagged may well have the value.
    if not len(scores):
        return
    test = ks_2samp(scores, usual := fit.calibration["monitor"])
    if test.pvalue < _UNLIKE_BY_CHANCE and test.statistic > _UNLIKE:
        which = "The ordinary texts" if is_labelled else f"Unless most hold {fit.monitor.value}, these texts"
        yield (
            f"{which} score unlike the calibration, with a median of {np.median(scores):z.2f} against "
            f"{np.median(usual):z.2f}, so the false-positive rate is not assured. Calibrate on texts of their kind "
            "and length."
        )


def _sites(monitor: Monitor, encoder: Callable[[], Encoder]) -> list[Site]:
    return stored_sites(monitor.site, list(monitor.layer_widths), monitor.sae, encoder)


def score_texts(monitor: Monitor, texts: Any, context: Context | None, quiet: bool) -> list[WatchedText]:
    context = context or Context()
    model = context.substitute or monitor.model
    pinned = monitor.model_revision if parse_source(model).on_hub and not context.substitute else None
    encoder = context.open(model, pinned, start_token=monitor.start_token, text_format=monitor.text_format)
    if encoder.revision != monitor.model_revision and not context.substitute:
        raise DimprobeError(
            f"{encoder.name} has changed since the monitor was fitted. Restore it, or fit again.",
            field="model",
        )
    if isinstance(texts, os.PathLike) or (isinstance(texts, str) and os.path.isfile(texts)):  # noqa: PTH113
        spans = context.texts(os.fspath(texts), "text")
    else:
        held = Context(in_memory={IN_MEMORY: [texts] if isinstance(texts, str) else texts})
        spans = held.texts(IN_MEMORY, "text")
    sites = _sites(monitor, lambda: encoder)
    layout = Layout.at(sites, monitor.layer_widths, encoder.namer)
    with progress_bar(quiet) as progress:
        lens = lens_on(encoder, layout, monitor.dimensions, progress)
        scorers = {"monitor": Scorer(np.array(monitor.weights), monitor.offset)}
        scanner = Scanner(lens, {"monitor": lambda trace, _: trace.activations}, scorers, monitor.window)
        return scanner.verdicts(monitor, spans, progress)[0]


def watch_model(monitor: Monitor, model: Any, *, stop: bool) -> AbstractContextManager[LiveScores]:
    return watching(model, monitor, _sites(monitor, lambda: Context().open(monitor.model)), stop=stop)
