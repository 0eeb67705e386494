"""Cards for a stored probe's dimensions, or for any that are named."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from probing.card_maker import cards_on, check_corpus, with_other_text
from probing.data.dataset import Task
from probing.encoders.cache import cached_vectors
from probing.encoders.encoder import Address, Layout
from probing.encoders.naming import parse_source
from probing.encoders.reader import Features, layout_of
from probing.errors import DimprobeError
from probing.io.disk import digest_of
from probing.operations.context import Context
from probing.operations.inputs import card_corpus, open_model
from probing.operations.probe import resolve
from probing.operations.stored import fitted_results, model_of, open_probe, probed_encoder, probed_sites
from probing.outcomes.cards import CardsOutcome
from probing.pipeline import Experiment, embed, with_cards
from probing.probe.linear import even_sample
from probing.progress import Progress
from probing.report.verdict import noun_at
from probing.schema.cards import MOST_CARDS, CardsSettings, ResultCards
from probing.schema.fields import IN_MEMORY, last_part, parse_settings
from probing.schema.names import place_of
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Result, listed
from probing.stats.ranks import column_aurocs

_ASSORTED = Path(__file__).parents[1] / "data/assorted.txt"
_RANKED_EXAMPLES = 1000


def cards(request: CardsSettings, context: Context) -> CardsOutcome:
    """Make the cards that the results lack. Cards on other text need no dataset."""
    if not request.result:
        return _without_a_probe(request, context)
    stored, progress = open_probe(request.result, context), context.progress
    results: Sequence[Result] = fitted_results(stored, request.attributes, request.layers, context)
    first, located = results[0], request.with_inputs(context.locate)
    corpus = card_corpus(located.card_corpus, first.text_column, context)
    notes: list[str] = []
    if corpus is not None:
        encoder, notes = probed_encoder(first, context, request.model)
        check_corpus(corpus, encoder)
    if request.dimensions:
        experiment, notes = _experiment(results, stored.settings, request, context)
        results = _of_named(results, experiment, request.dimensions, progress)
    elif not all(result.has_full_cards for result in results):
        dataset = request.dataset or stored.settings.dataset
        if dataset in context.in_memory or not dataset.endswith(IN_MEMORY):
            experiment, doubts = _experiment(results, stored.settings, request, context)
            experiment, searches = embed(experiment, progress, _joint_dimensions(results))
            _check_examples(results, experiment)
            results, notes = with_cards(experiment, searches, results, progress), notes or doubts
        elif corpus is None:
            raise DimprobeError(
                f"These results do not say where {first.dataset} is. Give it as `dataset`, or give other text.",
                field="dataset",
            )
        else:
            notes.append(f"{first.dataset} is not at hand, so the cards show only the other text.")
    made = [result.cards if result.has_full_cards else [] for result in results]
    if corpus is not None:
        sites = probed_sites(results, encoder)
        addresses: list[Address] = []
        for result in results:
            addresses += map(
                Layout.at(sites, result.widths, encoder.namer).address, result.dimensions[:MOST_CARDS]
            )
        shown = iter(cards_on(addresses, encoder, corpus, progress))
        others = [[next(shown) for _ in result.dimensions[:MOST_CARDS]] for result in results]
        made = [
            with_other_text(own, other) if own else other for own, other in zip(made, others, strict=True)
        ]
    described = [
        ResultCards(
            **result.model_dump(include={"dataset", "attribute", "folder", "unit", "model_labelled"}),
            model=result.model_name,
            place=result.place,
            score=result.curves.lead.label,
            cards=own,
        )
        for result, own in zip(results, made, strict=True)
    ]
    return CardsOutcome(settings=request, results=described, notes=notes)


def _without_a_probe(request: CardsSettings, context: Context) -> CardsOutcome:
    located = request.with_inputs(context.locate)
    fields = located.model_dump(include={"model", "sae", "device"}) | place_of(request.dimensions)
    place = parse_settings(ProbeSettings, fields | {"dataset": IN_MEMORY, "joint": len(fields["layers"]) > 1})
    encoder, find_sites, notes = open_model(place, context)
    corpus = card_corpus(located.card_corpus or str(_ASSORTED), None, context)
    assert corpus is not None
    check_corpus(corpus, encoder)
    if not request.card_corpus and (medium := encoder.medium()) != "text":
        raise DimprobeError(
            f"{encoder.name} reads {medium}. Give some with --card-corpus.", field="card_corpus"
        )
    if not request.card_corpus:
        notes.append(
            f"The cards are of {len(corpus)} assorted generated texts. Give your own with --card-corpus."
        )
    layout = layout_of(encoder, find_sites(), context.progress)
    addresses = list(map(layout.address, layout.named(request.dimensions, encoder.name)))
    source = request.card_corpus or "assorted texts"
    shown = ResultCards(
        dataset=context.upload_name(source) or last_part(source),
        model=str(request.model),
        attribute="",
        place=f"Named {noun_at(addresses[0].site.component, bool(request.sae))}s",
        folder="cards",
        unit="text",
        score="",
        model_labelled=False,
        cards=cards_on(addresses, encoder, corpus, context.progress),
    )
    return CardsOutcome(settings=request, results=[shown], notes=notes)


def _of_named(
    results: Sequence[Result], experiment: Experiment, names: Sequence[str], progress: Progress
) -> list[Result]:
    """The results as if they had selected these dimensions, with their cards."""
    if len({tuple(result.widths) for result in results}) > 1:
        raise DimprobeError(
            f"Choose the layer of the named dimensions. There are: {listed(results)}.", field="layers"
        )
    layout = Layout.at(experiment.sites, results[0].widths, experiment.encoder.namer)
    named = layout.named(names, experiment.model)
    experiment, searches = embed(replace(experiment, sites=layout.sites), progress, named)
    as_if = [result.model_copy(update={"dimensions": named}) for result in results]
    tasks, found = {task.attribute: task for task in experiment.tasks()}, []
    for result in with_cards(experiment, searches, as_if, progress):
        ranks = _ranks(experiment, layout, tasks[result.attribute], result, progress)
        own = [
            card.model_copy(update={"added": None, "rank": (rank, layout.width)})
            for card, rank in zip(result.cards, ranks, strict=True)
        ]
        found.append(result.model_copy(update={"cards": own}))
    return found


def _ranks(
    experiment: Experiment, layout: Layout, task: Task, result: Result, progress: Progress
) -> Iterator[int]:
    """Each card's place among all the dimensions, by AUROC for its value, or for a number's upper half."""
    sample = task.train.take(even_sample(task.train.labels, _RANKED_EXAMPLES))
    spans = experiment.dataset.spans
    needed = spans.wanting(sample.spans) if experiment.encoder.widths(layout.sites, progress) else spans
    features = Features(layout, cached_vectors(experiment.encoder, needed, layout.sites, progress))
    matrix = features.read(features.vectors.row_of_span[sample.spans])

    @cache
    def strengths(value: str | None) -> NDArray[np.float64]:
        is_own = sample.labels == task.values.index(value) if value else 2 * sample.labels >= len(task.values)
        return abs(column_aurocs(matrix, is_own) - 0.5)

    for dimension, card in zip(result.dimensions, result.cards, strict=True):
        yield 1 + int(np.count_nonzero(strengths(card.serves) > strengths(card.serves)[dimension]))


def _experiment(
    results: Sequence[Result], original: ProbeSettings, request: CardsSettings, context: Context
) -> tuple[Experiment, list[str]]:
    """The original experiment, rebuilt so that its vectors are found in the cache; and notes."""
    first = results[0]
    name, is_substitute = model_of(first, context, request.model)
    source = parse_source(name)
    notes = [] if source.kind in ("array", "neurox") else probed_encoder(first, context, request.model)[1]
    changes = {
        "model": request.model or context.substitute or first.model,
        "revision": first.model_revision if source.on_hub and not is_substitute else None,
        "dataset": request.dataset or original.dataset,
        "device": context.device,
        "cards": True,
        "tokens": first.text_format.tokens,
        "card_corpus": None,
        "controls": [each for each in original.controls if each != "untrained"],
    }
    experiment = resolve(original.model_copy(update=changes), context)
    if experiment.dataset.digest != first.data_hash:
        raise DimprobeError(
            f"{experiment.dataset.name} is not the data that was probed, or has changed since. Give the original as "
            "`dataset`, or probe it again with --cards.",
            field="dataset",
        )
    if not experiment.encoder.reads_text and experiment.encoder.revision != first.model_revision:
        raise DimprobeError(f"{name} does not hold the vectors that were probed. Give those.", field="model")
    # A study may have narrowed the values to those that its probes share.
    kept = {result.attribute: result.values for result in results if result.values}
    if any(task.values != kept.get(task.attribute, task.values) for task in experiment.tasks()):
        experiment = replace(experiment, wanted=replace(experiment.wanted, shared=kept))
    return experiment, notes


def _joint_dimensions(results: Sequence[Result]) -> list[int]:
    return [each for result in results if result.layer_widths for each in result.dimensions]


def _check_examples(results: Sequence[Result], experiment: Experiment) -> None:
    tasks = {task.attribute: task for task in experiment.tasks()}
    for result in results:
        task = tasks.get(result.attribute)
        sizes = [len(part.spans) for part in task.parts] if task else []
        # With folds, the hash is of every example.
        test_hash = digest_of(task.test.spans.tolist()) if task and not result.folds else result.test_hash
        if sizes != list(result.tokens.values()) or result.test_hash not in (None, test_hash):
            raise DimprobeError(
                f"The examples of {result.attribute} are not those that were probed, since the request's options "
                "were not kept with the result, or an earlier release split them otherwise. Give the job's id, or "
                "probe it again with --cards.",
                field="result",
            )
