"""Ablating the dimensions that a model relies on for each value of a label."""

from collections import defaultdict
from collections.abc import Sequence
from typing import cast

import numpy as np

from probing.card_maker import cards_on
from probing.data.dataset import Dataset, LabelledSpans, Task, pooled_spans, some_inputs
from probing.data.eligibility import build_tasks
from probing.data.inputs import Inputs, Spans
from probing.data.reading import eligibility_of
from probing.data.sources import dataset_name
from probing.data.values import value_key
from probing.edit.ablation import Ablation, Attribution, ablate_value
from probing.edit.edits import Editor, Units
from probing.encoders.encoder import Encoder, Layout, Site
from probing.encoders.hf.transformer import MediaTransformer
from probing.errors import DimprobeError, blaming
from probing.operations.context import Context
from probing.operations.inputs import open_model, prepare_dataset
from probing.operations.probe import resolve
from probing.operations.stored import open_probe
from probing.outcomes.ablate import AblateOutcome
from probing.pipeline import embed, findings
from probing.progress import in_parts, no_progress
from probing.report.verdict import noun_at
from probing.report.view import left_out
from probing.schema.ablation import AblateSettings
from probing.schema.fields import parse_settings
from probing.schema.names import is_head, place_of
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Result, Software, listed
from probing.wording import listing

_MOST_VALUES = 10
_CARDS, _CARD_TEXTS = 5, 200
_ALL_TEXTS = "all"


def ablate(request: AblateSettings, context: Context) -> AblateOutcome:
    stored = open_probe(request.from_result, context).results if request.from_result else []
    asked = _as_probe(request, stored)
    located = asked.with_inputs(context.locate)
    encoder, find_sites, notes = open_model(located, context)
    if encoder.medium() == "text":
        encoder.objective()
    dataset, tasks = _labelled(located, request, encoder, context)
    encoder, chosen = encoder.reading(dataset.spans), _chosen_values(tasks, request.values)
    classes = _classes(encoder, dataset, tasks) if isinstance(encoder, MediaTransformer) else {}
    spare = sum(len(task.values) for task in tasks) - sum(len(own) for _, own in chosen)
    if spare and not request.values:
        notes.append(f"Rarer values that were not ablated for: {spare:,}. Name any with --value.")
    sites = find_sites()
    _check_same_place(stored, sites, encoder)
    if not (stored or request.dimensions):
        named = asked.model_copy(update={"attributes": [task.attribute for task, _ in chosen]})
        experiment, searches = embed(resolve(named, context), context.progress)
        stored = [each.result for each in findings(experiment, searches, context.progress)]

    model = None if classes else encoder.language_model(context.progress)
    runner = model.runner if model else cast(MediaTransformer, encoder).classifier(context.progress)
    editor = Editor(runner, sites)
    layout = Layout(editor.widths, encoder.namer)
    by_head = request.unit == "head" or any(map(is_head, request.dimensions))
    units = Units.heads_of(layout, runner) if by_head else Units.dimensions_of(layout)
    given = units.layout.named(request.dimensions, encoder.name)
    ablation = Ablation(runner, model, classes, editor, units, dataset.spans, request, given)
    results = []
    for task, values in chosen:
        attribution = Attribution.of(ablation, task, context.progress)
        probed = next((each.dimensions for each in stored if each.attribute == task.attribute), [])
        for value, part in zip(values, in_parts(context.progress, "ablating", len(values)), strict=True):
            result = ablate_value(ablation, task, attribution, value, probed, part)
            if not by_head:
                leading = layout.named(result.rankings[result.lead].dimension_names[:_CARDS], encoder.name)
                addresses = list(map(layout.address, leading))
                cards = cards_on(addresses, encoder, _texts_of(task, dataset), no_progress, runner)
                result = result.model_copy(update={"cards": cards})
            results.append(result)
    return AblateOutcome(
        settings=request,
        dataset=context.upload_name(request.dataset) or dataset.name,
        data_hash=dataset.digest,
        model=asked.model,
        model_revision=encoder.revision,
        software=Software.here(runner.device.type),
        noun="head" if by_head else noun_at(sites[0].component, bool(sites[0].sae)),
        width=units.layout.width,
        scored="sub-token" if model else dataset.unit,
        results=results,
        notes=[*left_out(dataset.skipped, dataset.unit), *notes, *dataset.notes, *dataset.warnings],
    )


def _as_probe(request: AblateSettings, stored: Sequence[Result]) -> ProbeSettings:
    """The request for the probe that reads the same examples, at the same sites."""
    fields = request.model_dump(include=ProbeSettings.model_fields.keys() - {"values", "k"})
    if request.unit == "head":
        fields["site"] = "attention"
    elif request.dimensions and not (request.site or request.sae):
        fields["site"] = place_of(request.dimensions)["site"]
    for result in stored[:1]:
        place = {"layers": list(result.widths), "site": result.site, "sae": result.sae and result.sae.name}
        fields |= place | {"model": request.model or result.model, "start_token": result.start_token}
    if not fields["site"]:
        del fields["site"]
    unchecked = {"folds": 0, "baselines": [], "cards": False, "bootstrap": 0}
    return parse_settings(
        ProbeSettings, {**fields, **unchecked, "preset": "neurons", "k": max(request.k, 20)}
    )


def _labelled(
    located: ProbeSettings, request: AblateSettings, encoder: Encoder, context: Context
) -> tuple[Dataset, list[Task]]:
    """The dataset and its tasks. Named dimensions can also be ablated on bare texts, which then have one value."""
    try:
        dataset = prepare_dataset(located, context, encoder)
        return dataset, build_tasks(dataset, eligibility_of(located))
    except DimprobeError as error:
        wants_labels = request.values or request.attributes or request.label_columns
        if wants_labels or not request.dimensions or encoder.medium() != "text":
            raise
        note = f"The texts were read without labels. {error}"
    with blaming("dataset", ("file",)):
        spans = context.texts(located.dataset, "text", request.text_column)
    everything = LabelledSpans(np.arange(len(spans)), np.zeros(len(spans), np.int64))
    ids, split = list(map(str, range(1, len(spans) + 1))), np.zeros(len(spans), np.int8)
    dataset = Dataset(
        dataset_name(located.dataset),
        None,
        spans.digest,
        spans,
        (),
        [],
        split,
        ids,
        notes=(note,),
        unit="text",
    )
    return dataset, [Task("texts", [_ALL_TEXTS], everything, everything.take(slice(0)), everything)]


def _chosen_values(tasks: list[Task], asked: Sequence[str]) -> list[tuple[Task, list[int]]]:
    """Each task that has values to ablate for, with those values."""
    if not asked:
        sizes = [
            (-count, at, value)
            for at, task in enumerate(tasks)
            for value, count in enumerate(np.bincount(task.train.labels))
        ]
        pairs = sorted((at, value) for _, at, value in sorted(sizes)[:_MOST_VALUES])
    else:
        pairs = [pair for name in dict.fromkeys(asked) for pair in _places_of(name, tasks)]
    chosen = [
        (task, [value for own, value in dict.fromkeys(pairs) if own == at]) for at, task in enumerate(tasks)
    ]
    return [(task, values) for task, values in chosen if values]


def _places_of(name: str, tasks: list[Task]) -> list[tuple[int, int]]:
    found = []
    for at, task in enumerate(tasks):
        ends = {"low": 0, "high": len(task.values) - 1} if task.is_numeric else {}
        known = {value_key(value): place for place, value in enumerate(task.values)} | ends
        if value_key(name) in known:
            found.append((at, known[value_key(name)]))
    if not found:
        values = listing([value for task in tasks for value in task.values], 20)
        raise DimprobeError(
            f"There is no value {name!r} to ablate for. The values are {values}.", field="values"
        )
    return found


def _check_same_place(stored: Sequence[Result], sites: Sequence[Site], encoder: Encoder) -> None:
    if len({tuple(result.widths) for result in stored}) > 1:
        raise DimprobeError(
            f"That probe has several layers' results: {listed(stored)}. Give one's folder.", field="from"
        )
    for result in stored[:1]:
        if (result.model_revision, list(result.widths)) != (encoder.revision, [site.layer for site in sites]):
            raise DimprobeError(
                f"That result is of {result.model} at revision {result.model_revision[:12]}, and this is "
                f"{encoder.name} at {encoder.revision[:12]}. Give the model and the revision that were probed.",
                field="from",
            )


def _texts_of(task: Task, dataset: Dataset) -> Inputs:
    """A sample of the held-out inputs, whole, for the cards."""
    sample = dataset.spans.take(np.sort(some_inputs(dataset.spans, task.test.spans, _CARD_TEXTS)))
    return Spans.of_whole_texts(sample.texts()) if isinstance(sample, Spans) else sample


def _classes(encoder: MediaTransformer, dataset: Dataset, tasks: list[Task]) -> dict[int, int]:
    """Each example's class among the classifier's. ImageNet's have several names each, with commas between."""
    names, (task, *others) = encoder.classes(), tasks
    if others or dataset.unit == "span":
        raise DimprobeError(
            "A classifier gives one class for each whole file. Give one column of those.", field="dataset"
        )
    known: defaultdict[str, set[int]] = defaultdict(set)
    for number, name in enumerate(names):
        for spelling in (name, *name.split(",")):
            known[value_key(spelling.replace("_", " "))].add(number)
    found = [known[value_key(value.replace("_", " "))] for value in task.values]
    if strays := [value for value, own in zip(task.values, found, strict=True) if len(own) != 1]:
        raise DimprobeError(
            f"These values are not each one class of {encoder.name}, so it has no loss for them: {listing(strays, 8)}. "
            f"Name them as its config.json does: {listing([repr(name) for name in names], 3)}.",
            field="dataset",
        )
    examples = pooled_spans(task.parts)
    return {
        example: min(found[label])
        for example, label in zip(examples.spans.tolist(), examples.labels, strict=True)
    }
