"""Treebank → labels → vectors → fit → greedy selection → curves and figures."""

import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path

from probing.checks.probed import Probed, extreme_words, vectors_for
from probing.checks.suite import Scrutiny
from probing.data.dataset import Task
from probing.data.eligibility import build_tasks
from probing.encoders.embed import embed
from probing.encoders.encoder import NO_VECTOR, Embedding
from probing.errors import DimprobeError
from probing.preparation import prepare_corpus
from probing.probe.selection import select
from probing.progress import Progress, in_parts, no_progress
from probing.report.html import write_probe_report
from probing.report.result_folder import write_result_files
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import ProbeOutcome, Result
from probing.stats.aggregates import dimensions_to_reach


def run_probe(
    settings: ProbeSettings,
    folder: Path,
    progress: Progress = no_progress,
    *,
    allow_pickle: bool = False,
    treebank_name: str | None = None,
    as_requested: ProbeSettings | None = None,
    checkpoint: Callable[[], None] | None = None,
) -> ProbeOutcome:
    """Probe every attribute at every layer. Each result's files and the report go into `folder`.

    `as_requested` is what the results show, where `settings` names local copies of uploads or taggers.
    `checkpoint` is called after each result. With it, results already in `folder` are taken to be from an earlier
    attempt at the same request, and are kept.
    """
    shown = as_requested or settings
    scrutiny = Scrutiny(settings, allow_pickle)
    corpus = prepare_corpus(settings, progress, allow_pickle=allow_pickle)
    corpus = replace(corpus, name=treebank_name or corpus.name)
    results: list[Result] = []
    notes = list(corpus.notes)

    # Tasks are built before embedding too, so that a wrong attribute costs seconds and not minutes.
    if tasks := build_tasks(corpus, settings):
        embedding = embed(corpus.sentences(), settings, progress=progress, allow_pickle=allow_pickle)
        _check_named_dimensions(settings, embedding)
        notes += embedding.notes
        if (no_vector := embedding.row_of_word == NO_VECTOR).any():
            corpus = corpus.without_words(no_vector, embedding.missing_reason)
            tasks = build_tasks(corpus, settings)
        scrutiny.prepare(corpus, embedding, progress)
        finished = _finished_results(folder, corpus.digest, embedding.revision) if checkpoint else {}

        pairs = list(product(zip(tasks, _folder_names(tasks), strict=True), sorted(embedding.layers)))
        parts_each = 1 + len(scrutiny.slow_checks)
        parts = in_parts(progress, "probing", len(pairs) * parts_each, done=len(finished) * parts_each)
        for (task, name), layer in pairs:
            if result := finished.get((task.attribute, layer)):
                results.append(result)
                continue
            splits = vectors_for(task, embedding, layer)
            probed = Probed(corpus, task, splits, select(splits, settings.probe_options(), next(parts)))
            result = _describe(probed, shown, embedding.revision, layer, f"{name}-layer{layer}")
            result = scrutiny.add_to(result, probed, parts)
            write_result_files(probed, result, settings, folder / result.folder)
            results.append(result)
            if checkpoint:
                checkpoint()

    outcome = ProbeOutcome(settings=shown, results=results, skipped=dict(corpus.skipped), notes=notes)
    folder.mkdir(parents=True, exist_ok=True)
    write_probe_report(outcome, folder)
    return outcome


def _finished_results(folder: Path, data_hash: str, revision: str) -> dict[tuple[str, int], Result]:
    """What an earlier attempt left, by attribute and layer. It goes if the data or the model has changed since."""
    finished = {}
    for file in folder.glob("*/result.json"):
        result = Result.model_validate_json(file.read_bytes())
        if (result.data_hash, result.model_revision) == (data_hash, revision):
            finished[result.attribute, result.layer] = result
        else:
            shutil.rmtree(file.parent)
    return finished


def _check_named_dimensions(settings: ProbeSettings, embedding: Embedding) -> None:
    width = min(vectors.shape[1] for vectors in embedding.layers.values())
    plotted = [dimension for pair in settings.plot_pairs for dimension in pair]
    for field, dimensions in (("given_dimensions", settings.given_dimensions), ("plot_pairs", plotted)):
        if max(dimensions, default=0) >= width:
            raise DimprobeError(
                f"{field} names dimension {max(dimensions)}, but {settings.model} has dimensions 0 to {width - 1}.",
                field=field,
            )


def _folder_names(tasks: list[Task]) -> list[str]:
    """Attributes are users' text, so a folder takes only their plain letters, and a number on a clash."""
    names: dict[str, str] = {}
    for task in tasks:
        name = re.sub(r"[^A-Za-z0-9]+", "_", task.attribute).strip("_")[:60] or "attribute"
        name = f"{name}.{len(names)}" if name.lower() in names else name
        names[name.lower()] = name
    return list(names.values())


def _describe(probed: Probed, settings: ProbeSettings, revision: str, layer: int, folder: str) -> Result:
    corpus, splits, selection = probed.corpus, probed.splits, probed.selection
    return Result(
        treebank=corpus.name,
        language=corpus.language,
        model=settings.model,
        model_revision=revision,
        data_hash=corpus.digest,
        model_labelled=settings.labels_from is not None,
        attribute=probed.task.attribute,
        layer=layer,
        values=splits.values,
        tokens={part.name: len(part) for part in (splits.train, splits.dev, splits.test)},
        width=splits.train.width,
        constant_dimensions=selection.constant_dimensions,
        estimator=settings.estimator,
        fitted={**selection.model.settings, "temperature": selection.probe.temperature},
        dimensions=selection.dimensions,
        curves=selection.curves,
        entropy=selection.entropy,
        majority_accuracy=selection.majority_accuracy,
        full_accuracy=selection.full_accuracy,
        per_value=selection.per_value,
        confusion=selection.confusion,
        dimensions_to_reach=dimensions_to_reach(selection.curves),
        extreme_words=extreme_words(probed),
        warnings=[*corpus.warnings, *selection.warnings],
        folder=folder,
    )
