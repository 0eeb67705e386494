"""Cards: what each dimension responds to, how it goes with the label, and what it writes to the vocabulary.

The measures need only the probe's vectors. The snippets take a short second pass of the model, over a few texts.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from probing.data.dataset import Task
from probing.data.inputs import Inputs, Spans
from probing.data.media import Media
from probing.data.values import conflicting, numbered
from probing.devices import chunks
from probing.encoders.encoder import Address, Encoder, Layout
from probing.encoders.reader import Features
from probing.errors import DimprobeError
from probing.io.disk import remembered
from probing.probe.examples import Examples, Splits
from probing.progress import Progress
from probing.schema.cards import (
    MOST_CARDS,
    MOST_CORPUS_TEXTS,
    Card,
    ScoredWord,
    Snippets,
    Spread,
    StandIn,
)
from probing.schema.results import Result
from probing.snippets import LONGEST_SPAN, Profile, examples_in_context, media_snippets, snippets_of
from probing.stats.intervals import Floats
from probing.stats.ranks import spearman, value_aurocs
from probing.wording import excerpt

if TYPE_CHECKING:
    from probing.encoders.hf.lens import Lens
    from probing.encoders.hf.media import MediaLens
    from probing.encoders.hf.runner import Runner


_STAND_INS, _STAND_IN_EXAMPLES = 3, 2000
_WORDS_PER_END = 10

_VOCABULARY, _BRIEF_CARDS = 10, 5
# Part of the key of remembered cards. Raise it when what a card shows of the model changes.
_VERSION = 5


def spreads(activations: Floats, labels: NDArray[np.int64], values: Sequence[str]) -> dict[str, Spread]:
    by_value = {values[label]: activations[labels == label] for label in np.unique(labels)}
    return {
        value: Spread(
            percentiles=np.percentile(own, [5, 25, 50, 75, 95]).tolist(),
            mean=own.mean(),
            nonzero=np.mean(own != 0),
        )
        for value, own in by_value.items()
    }


def stand_ins(examples: Examples, dimensions: list[int], layout: Layout) -> list[list[StandIn]]:
    """For each dimension, the others that are most correlated with it, either way."""
    sample = examples.take(np.sort(np.random.default_rng(0).permutation(len(examples))[:_STAND_IN_EXAMPLES]))
    own = sample.columns(dimensions)
    own -= own.mean(0)
    products, sums, squares = 0.0, 0.0, 0.0
    for chunk in chunks(len(sample), sample.cells_per_row, 2**20):
        block = sample.take(chunk).matrix().astype(np.float64)
        products += block.T @ own[chunk]
        sums, squares = sums + block.sum(0), squares + (block * block).sum(0)
    variation = squares - np.square(sums) / len(sample)
    # A constant column's variation is only rounding error, and is set to 0.
    scales = np.outer(
        np.sqrt(np.where(variation > 1e-12 * squares, variation, 0)), np.linalg.norm(own, axis=0)
    )
    correlations = np.divide(products, scales, out=np.zeros_like(scales), where=scales > 0)
    correlations[sample.places(dimensions), range(len(dimensions))] = 0
    return [
        [
            StandIn(name=layout.address(int(sample.dimensions[place])).name, correlation=column[place])
            for place in np.argsort(-abs(column), kind="stable")[:_STAND_INS]
            if column[place]
        ]
        for column in correlations.T
    ]


class DistinctWords:
    """The distinct words or spans among some examples. A form that takes two values counts as two words."""

    def __init__(
        self, spans: Spans, examples: NDArray[np.int64], labels: NDArray[np.int64], values: Sequence[str]
    ) -> None:
        pairs = zip(examples.tolist(), labels.tolist(), strict=True)
        labelled = [(spans.forms[span], values[label]) for span, label in pairs]
        self._words, self.of_example = list(dict.fromkeys(labelled)), numbered(labelled)
        # The highest and the lowest words must not overlap.
        self.per_end = min(_WORDS_PER_END, len(self._words) // 2)

    def at_the_ends(self, activations: Floats) -> dict[str, list[ScoredWord]]:
        """The `highest` and the `lowest` words, by their mean activations."""
        means = np.bincount(self.of_example, activations) / np.bincount(self.of_example)
        order = np.argsort(means, kind="stable")
        return {
            end: [
                ScoredWord(
                    form=excerpt(self._words[word][0], LONGEST_SPAN),
                    value=self._words[word][1],
                    activation=means[word],
                )
                for word in words[: self.per_end]
            ]
            for end, words in (("highest", order[::-1]), ("lowest", order))
        }


def brief_cards(result: Result, task: Task, splits: Splits, layout: Layout, spans: Inputs) -> list[Card]:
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
    spans: Inputs,
    corpus: Inputs | None,
    progress: Progress,
) -> list[list[Card]]:
    """For each result, with the task and the features that it came from. They share one short pass of the model."""
    addresses: list[Address] = []
    profiles: list[Profile] = []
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
            profiles.append(replace(over, column=len(addresses)))
            addresses.append(address)
            measured.append(fields)

    def look(lens: Any) -> list[Snippets]:
        if isinstance(spans, Media):
            return media_snippets(profiles, spans, lens, progress)
        return snippets_of(profiles, spans.as_texts(), lens, progress)

    if encoder.has_subtokens and profiles:
        examples = hashlib.sha256()
        for each in profiles:
            examples.update(each.examples.tobytes() + each.activations.tobytes())
        question: list[Any] = [spans.digest, examples.hexdigest()]
        question += [(task.digest, task.values, task.written(task.test)) for _, task, _ in probes]
        shown = _through_lens(encoder, addresses, question, look, progress)
    else:
        shown = [examples_in_context(each, spans).model_dump() for each in profiles]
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
    texts: Inputs,
    progress: Progress,
    loaded: "Runner | None" = None,
) -> list[Card]:
    """Cards without labels, from whole texts ranked by their highest sub-token."""
    check_corpus(texts, encoder)
    encoder = encoder.reading_corpus(texts)

    def look(lens: Any) -> list[Snippets]:
        if isinstance(texts, Media):
            return _in_media(lens, addresses, texts, progress)
        return _in_corpus(lens, addresses, texts.as_texts(), progress)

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


def check_corpus(texts: Inputs, encoder: Encoder) -> None:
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
    result: Result, task: Task, splits: Splits, addresses: Sequence[Address], spans: Inputs
) -> list[tuple[Profile, dict[str, Any]]]:
    """Each dimension's range over all the examples, and the fields of its card that need no model."""
    dimensions, values = result.dimensions[: len(addresses)], task.values
    examples, labels = (
        np.concatenate([getattr(p, name) for p in task.parts]) for name in ("spans", "labels")
    )
    columns = np.concatenate([part.columns(dimensions) for part in splits.parts if len(part)]).T
    learnt = slice(-len(task.test.spans))
    # Under folds the headline scores every example, and so does a card.
    test = slice(None) if result.folds else slice(-len(task.test.spans), None)
    has_words = isinstance(spans, Spans) and result.unit != "text"
    words = DistinctWords(spans.as_texts(), examples, labels, values) if has_words else None
    named = [label for part in task.parts for label in task.written(part)]
    numbers = (
        np.concatenate([part.quantities for part in splits.parts if len(part)])[test]
        if task.is_numeric
        else None
    )
    least = _least_clear(result, task, spans.input_of(examples), test)
    gains = np.diff(getattr(result.curves, result.curves.lead.name), prepend=0)
    found = []
    for place, activations in enumerate(columns):
        own = _profile(addresses[place], place, examples, activations, named)
        fields: dict[str, Any] = {
            "by_value": spreads(activations[test], labels[test], values),
            "added": gains[place] if place < len(gains) else None,
            "fires": np.mean(activations > 0) if own.has_threshold else None,
            **(words.at_the_ends(activations) if words else {}),
        }
        if numbers is None:
            before, on_test = (
                value_aurocs(activations[part], labels[part], values) for part in (learnt, test)
            )
            serves = max(before, key=before.__getitem__)
            fields |= {"serves": serves, "auroc": on_test.get(serves), "aurocs": on_test}
            fields["is_clear"] = spearman(activations[test], labels[test] == values.index(serves)) > least
        else:
            fields["correlation"] = spearman(activations[test], numbers)
            fields["is_clear"] = abs(fields["correlation"]) > least
        found.append((own, fields))
    return found


def _least_clear(result: Result, task: Task, texts: NDArray[np.int64], scored: slice) -> float:
    """The rank correlation with the label that chance gives any of a result's cards one time in twenty.

    Under folds the examples are those from which the dimensions were selected, so every candidate counts as tried.
    """
    groups = [part.groups for part in task.parts if part.groups is not None]
    group_of = (np.concatenate(groups) if groups else texts)[scored]
    labels = np.concatenate([part.labels for part in task.parts])[scored]
    # A group of one value is one observation. Within one of several values, such as a speaker, each example is.
    is_mixed = conflicting(group_of, labels) & (result.unit != "word")
    independent = int(is_mixed.sum()) + len(np.unique(group_of[~is_mixed]))
    tried = (
        result.width * max(len(task.values) - 1, 1)
        if result.folds
        else min(len(result.dimensions), MOST_CARDS)
    )
    return float(-ndtri(0.025 / tried) / np.sqrt(max(independent - 1, 1)))


def _profile(
    address: Address,
    place: int,
    examples: NDArray[np.int64],
    activations: NDArray[np.floating],
    values: Sequence[str | None],
) -> Profile:
    is_sparse = bool(address.site.sae)
    return Profile(place, examples, activations, values, place, is_sparse, address.site.has_threshold)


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
    profiles = [
        _profile(address, place, examples, peaks[read, place], unlabelled)
        for place, address in enumerate(addresses)
    ]
    return [
        each.model_copy(update={"token_fires": float(fired / tokens) if own.has_threshold else None})
        for each, own, fired in zip(
            snippets_of(profiles, texts, lens, progress), profiles, firing, strict=True
        )
    ]


def _in_media(
    lens: "MediaLens", addresses: Sequence[Address], media: Media, progress: Progress
) -> list[Snippets]:
    """Whole files, ranked by their mean activations."""
    read, means = np.flatnonzero(media.is_readable[media.starts[:-1]]), []
    for firing in lens.firings(media, read.tolist()):
        means.append([each.mean() for each in firing.activations])
        progress("cards", len(means), len(read))
    whole = replace(media, starts=np.arange(media.input_count + 1), times=None)
    profiles = [
        _profile(address, place, read, own, [None] * len(read))
        for place, (address, own) in enumerate(zip(addresses, np.transpose(means), strict=True))
    ]
    return media_snippets(profiles, whole, lens, progress)


def _through_lens(
    encoder: Encoder,
    addresses: Sequence[Address],
    question: list[Any],
    look: "Callable[[Lens], list[Snippets]]",
    progress: Progress,
    loaded: "Runner | None" = None,
) -> list[dict[str, Any]]:
    """What `look` finds, with each dimension's vocabulary. It is cached, so that a repeat loads no model.

    A model in memory is not cached, since its identity leaves out its head.
    """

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
