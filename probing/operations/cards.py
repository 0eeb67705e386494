"""Cards for a stored probe's dimensions."""

from collections.abc import Sequence
from dataclasses import replace

from probing.cards import cards_on, check_corpus, with_other_text
from probing.encoders.encoder import Address, Layout
from probing.encoders.naming import parse_source
from probing.errors import DimprobeError
from probing.io.disk import digest_of
from probing.operations.context import Context
from probing.operations.inputs import card_corpus
from probing.operations.probe import resolve
from probing.operations.stored import fitted_results, model_of, open_probe, probed_encoder, probed_sites
from probing.outcomes.cards import CardsOutcome
from probing.pipeline import Experiment, embed, with_cards
from probing.schema.cards import MOST_CARDS, CardsSettings, ResultCards
from probing.schema.fields import IN_MEMORY
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Result


def cards(request: CardsSettings, context: Context) -> CardsOutcome:
    """Make the cards that the results lack. Cards on other text need no dataset."""
    stored, progress = open_probe(request.result, context), context.progress
    results: Sequence[Result] = fitted_results(stored, request.attributes, request.layers, context)
    first, located = results[0], request.with_inputs(context.locate)
    corpus = card_corpus(located.card_corpus, first.text_column, context)
    notes: list[str] = []
    if corpus is not None:
        encoder, notes = probed_encoder(first, context, request.model)
        check_corpus(corpus, encoder)
    if not all(result.has_full_cards for result in results):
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
            widths = {site: result.widths[site.layer] for site in sites if site.layer in result.widths}
            addresses += map(Layout(widths, encoder.namer).address, result.dimensions[:MOST_CARDS])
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
        "card_corpus": None,
        "intervene": 0,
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
                "were not kept with the result. Give the job's id, or probe it again with --cards.",
                field="result",
            )
