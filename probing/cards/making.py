"""Cards for a probe's dimensions, or for any addresses on any text."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from probing.cards.measures import Words, aurocs, spearman, spreads, stand_ins
from probing.cards.snippets import Range, examples_in_context, snippets_of
from probing.data.dataset import Task
from probing.data.inputs import Spans
from probing.encoders.addresses import Address, Layout
from probing.encoders.encoder import Encoder
from probing.encoders.features import Features
from probing.errors import DimprobeError
from probing.io.disk import remembered
from probing.probe.target import Splits
from probing.progress import Progress
from probing.schema.cards import MOST_CARDS, MOST_CORPUS_TEXTS, Card, Snippets
from probing.schema.results import Result

if TYPE_CHECKING:
    from probing.encoders.hf.lens import Lens
    from probing.encoders.hf.models import LanguageModel

_VOCABULARY, _BRIEF_CARDS = 10, 5
# Part of the key of remembered cards. Raise it when what a card shows of the model changes.
_VERSION = 5


def brief_cards(result: Result, task: Task, splits: Splits, layout: Layout, spans: Spans) -> list[Card]:
    """Cards for the first few dimensions from the probe's own vectors, with no pass of the model."""
    addresses = list(map(layout.address, result.dimensions[:_BRIEF_CARDS]))
    return [
        Card(name=address.name, brief=True, **fields, **dict(examples_in_context(over, spans)))
        for address, (over, fields) in zip(
            addresses, _measured(result, task, splits, addresses, spans), strict=True
        )
    ]


def cards_of(
    probes: Sequence[tuple[Result, Task, Features]],
    encoder: Encoder,
    spans: Spans,
    corpus: Spans | None,
    progress: Progress,
) -> list[list[Card]]:
    """For each result, with the task and the features that it came from. They share one short pass of the model."""
    addresses: list[Address] = []
    ranges: list[Range] = []
    measured: list[dict[str, Any]] = []
    for result, task, features in probes:
        progress("cards", 0, 1)
        dimensions, splits = result.dimensions[:MOST_CARDS], features.splits(task)
        own = list(map(features.layout.address, dimensions))
        measures = _measured(result, task, splits, own, spans)
        for (_, fields), others in zip(
            measures, stand_ins(splits.train, dimensions, features.layout), strict=True
        ):
            fields["stand_ins"] = others
        for address, (over, fields) in zip(own, measures, strict=True):
            ranges.append(replace(over, column=len(addresses)))
            addresses.append(address)
            measured.append(fields)

    def look(lens: "Lens") -> list[Snippets]:
        return snippets_of(ranges, spans, lens, progress)

    if encoder.has_subtokens and ranges:
        examples = hashlib.sha256()
        for each in ranges:
            examples.update(each.examples.tobytes() + each.activations.tobytes())
        question: list[Any] = [spans.digest, examples.hexdigest()]
        question += [(task.digest, task.values, task.written(task.test)) for _, task, _ in probes]
        shown = _through_lens(encoder, addresses, question, look, progress)
    else:
        shown = [examples_in_context(each, spans).model_dump() for each in ranges]
    cards: Iterator[Card] = (
        Card(name=address.name, neuronpedia=_neuronpedia(address), **fields, **seen)
        for address, fields, seen in zip(addresses, measured, shown, strict=True)
    )
    if corpus:
        cards = iter(with_other_text(list(cards), cards_on(addresses, encoder, corpus, progress)))
    return [[next(cards) for _ in result.dimensions[:MOST_CARDS]] for result, _, _ in probes]


def cards_on(
    addresses: Sequence[Address],
    encoder: Encoder,
    texts: Spans,
    progress: Progress,
    loaded: "LanguageModel | None" = None,
) -> list[Card]:
    """Cards without labels, from whole texts ranked by their highest sub-token."""
    check_corpus(texts, encoder)
    encoder = encoder.reading_corpus(texts)

    def look(lens: "Lens") -> list[Snippets]:
        return _in_corpus(lens, addresses, texts, progress)

    shown = _through_lens(encoder, addresses, [texts.digest], look, progress, loaded) if addresses else []
    return [
        Card(name=address.name, neuronpedia=_neuronpedia(address), **seen)
        for address, seen in zip(addresses, shown, strict=True)
    ]


def with_other_text(cards: Sequence[Card], on_other_text: Sequence[Card]) -> list[Card]:
    return [
        card.model_copy(
            update={"elsewhere": Snippets(**other.model_dump(include=set(Snippets.model_fields)))}
        )
        for card, other in zip(cards, on_other_text, strict=True)
    ]


def check_corpus(texts: Spans, encoder: Encoder) -> None:
    if not encoder.has_subtokens:
        raise DimprobeError(
            f"Only a Hugging Face model has sub-tokens to shade in other text. Leave that out for {encoder.name}.",
            field="card_corpus",
        )
    if not any(map(str.strip, texts.forms)):
        raise DimprobeError("There is no text for the cards. Give at least one.", field="card_corpus")
    if texts.input_count > MOST_CORPUS_TEXTS:
        raise DimprobeError(
            f"Cards read at most {MOST_CORPUS_TEXTS:,} texts, and there are {texts.input_count:,}. Give a sample.",
            field="card_corpus",
        )


def _measured(
    result: Result, task: Task, splits: Splits, addresses: Sequence[Address], spans: Spans
) -> list[tuple[Range, dict[str, Any]]]:
    """Each dimension's range over all the examples, and the fields of its card that need no model."""
    dimensions, values = result.dimensions[: len(addresses)], task.values
    examples, labels = (
        np.concatenate([getattr(p, name) for p in task.parts]) for name in ("spans", "labels")
    )
    columns = np.concatenate([part.columns(dimensions) for part in splits.parts if len(part)]).T
    learnt, test = slice(-len(task.test.spans)), slice(-len(task.test.spans), None)
    words = None if result.unit == "text" else Words(spans, examples, labels, values)
    named, numbers = [label for part in task.parts for label in task.written(part)], task.test.numbers
    gains = np.diff(getattr(result.curves, result.curves.lead.name), prepend=0)
    found = []
    for place, activations in enumerate(columns):
        own = _range(addresses[place], place, examples, activations, named)
        fields: dict[str, Any] = {
            "by_value": spreads(activations[test], labels[test], values),
            "added": gains[place],
            "fires": np.mean(activations > 0) if own.has_threshold else None,
            **(words.at_the_ends(activations) if words else {}),
        }
        if numbers is None:
            before, on_test = (aurocs(activations[part], labels[part], values) for part in (learnt, test))
            serves = max(before, key=before.__getitem__)
            fields |= {"serves": serves, "auroc": on_test.get(serves), "aurocs": on_test}
        else:
            fields["correlation"] = spearman(activations[test], numbers)
        found.append((own, fields))
    return found


def _range(
    address: Address,
    place: int,
    examples: NDArray[np.int64],
    activations: NDArray[np.floating],
    values: Sequence[str | None],
) -> Range:
    is_sparse = bool(address.site.sae)
    return Range(
        place, examples, activations, values, place, is_sparse, is_sparse or address.site.component == "mlp"
    )


def _in_corpus(
    lens: "Lens", addresses: Sequence[Address], texts: Spans, progress: Progress
) -> list[Snippets]:
    """One pass keeps only each text's peaks, and a second reads the few texts that are shown."""
    peaks = np.full((texts.input_count, len(addresses)), np.nan, np.float32)
    tokens, firing = 0, np.zeros(len(addresses))
    for trace in lens.traces(texts, range(texts.input_count)):
        if len(rows := trace.activations[trace.tokenised.in_examples()]):
            peaks[trace.text] = np.fmax(peaks[trace.text], rows.max(0))
            tokens, firing = tokens + len(rows), firing + (rows > 0).sum(0)
        progress("cards", trace.text + 1, texts.input_count)
    if not tokens:
        raise DimprobeError("The model finds no sub-token in the cards' text. Check it.", field="card_corpus")
    read = np.flatnonzero(~np.isnan(peaks[:, 0]))
    examples, unlabelled = texts.starts[read], [None] * len(read)
    ranges = [
        _range(address, place, examples, peaks[read, place], unlabelled)
        for place, address in enumerate(addresses)
    ]
    return [
        each.model_copy(update={"token_fires": float(fired / tokens) if own.has_threshold else None})
        for each, own, fired in zip(snippets_of(ranges, texts, lens, progress), ranges, firing, strict=True)
    ]


def _through_lens(
    encoder: Encoder,
    addresses: Sequence[Address],
    question: list[Any],
    look: "Callable[[Lens], list[Snippets]]",
    progress: Progress,
    loaded: "LanguageModel | None" = None,
) -> list[dict[str, Any]]:
    """Remembered, so that a repeat loads no model. What identifies a model in memory leaves out its head."""

    def answer() -> list[dict[str, Any]]:
        lens = encoder.lens(addresses, progress, loaded)
        return [
            each.model_dump() | {"promotes": promotes, "suppresses": suppresses}
            for each, (promotes, suppresses) in zip(look(lens), lens.vocabulary(_VOCABULARY), strict=True)
        ]

    where = [(each.name, each.site.component, each.site.sae and each.site.sae.revision) for each in addresses]
    key = ["cards", _VERSION, encoder.identity(), where, question]
    return remembered(key, answer) if encoder.is_stored() else answer()


def _neuronpedia(address: Address) -> str | None:
    source = address.site.sae and address.site.sae.neuronpedia_id
    return f"https://www.neuronpedia.org/{source}/{address.index}" if source else None
