"""Cards: what each dimension responds to, how it goes with the label, and what it writes to the vocabulary.

The measures need only the probe's vectors. The snippets take a short second pass of the model, over a few texts.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import regex
from numpy.typing import NDArray
from scipy.special import ndtri

from probing.data.dataset import Task
from probing.data.inputs import Inputs, Spans
from probing.data.media import Media
from probing.data.thumbnails import thumbnail
from probing.data.values import conflicting, numbered
from probing.devices import chunks
from probing.encoders.encoder import Address, Encoder, Layout
from probing.encoders.reader import Features
from probing.errors import DimprobeError
from probing.io.disk import remembered
from probing.probe.examples import Examples, Splits
from probing.progress import Progress, no_progress
from probing.schema.cards import (
    MOST_CARDS,
    MOST_CORPUS_TEXTS,
    Card,
    ScoredWord,
    Snippet,
    Snippets,
    Spread,
    StandIn,
)
from probing.schema.results import Result
from probing.stats.intervals import Floats
from probing.wording import excerpt

if TYPE_CHECKING:
    from probing.encoders.hf.lens import Lens, Trace
    from probing.encoders.hf.media import MediaLens
    from probing.encoders.hf.runner import Runner


_STAND_INS, _STAND_IN_EXAMPLES = 3, 2000
_WORDS_PER_END, LONGEST_SPAN = 10, 240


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


def aurocs(activations: Floats, labels: NDArray[np.int64], values: Sequence[str]) -> dict[str, float]:
    """The AUROC of each value that occurs, against the rest."""
    counts, rank_sums = np.bincount(labels), np.bincount(labels, _ranks(activations))
    return {
        value: float((ranks - count * (count + 1) / 2) / (count * (len(labels) - count)))
        for value, count, ranks in zip(values, counts, rank_sums, strict=False)
        if 0 < count < len(labels)
    }


def spearman(activations: Floats, numbers: NDArray[Any]) -> float:
    varies = np.ptp(activations) and (numbers != numbers[0]).any()
    return float(np.corrcoef(_ranks(activations), _ranks(numbers))[0, 1]) if varies else 0.0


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


def _ranks(numbers: Floats) -> Floats:
    """Ranks from 1, with ties sharing their mean. `scipy.stats.rankdata` takes too long to import."""
    _, places, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]


_SHOWN = {"top": 5, "middle": 2, "bottom": 2}
_MOST_TOKENS, _TRIGGERS = 96, 8

_CONTEXT = 60  # characters
# For snippets, the model rereads _SHARE_READ of the texts, or enough for _EXAMPLES_READ examples if that is more.
_SHARE_READ, _EXAMPLES_READ = 1 / 16, 160
_MOST_READ = 2000
_SAMPLED_TEXTS = 32
# Two letters within one word. Only scripts with letter case count, since most others put no spaces between words.
_WITHIN_A_WORD, _LONGEST_WORD = regex.compile(r"\p{Cased}[\p{Cased}'’]"), 20


@dataclass(frozen=True)
class Profile:
    """One dimension's activations on some examples, from which a card's snippets are chosen."""

    column: int
    """The dimension's place among the lens's addresses."""
    examples: NDArray[np.int64]  # their spans
    activations: NDArray[np.floating]
    values: Sequence[str | None]  # (examples,)
    place: int = 0
    """Its place in the selection. Earlier dimensions get their texts read first."""
    is_sparse: bool = False
    has_threshold: bool = False
    """Whether 0 means that it is off, as it does for a neuron or a feature."""

    @cached_property
    def ranks(self) -> NDArray[np.int64]:
        """Each example's rank, from 0 for the highest activation."""
        return np.argsort(np.argsort(-self.activations, kind="stable"))

    def shown(self, spans: Inputs, texts: Iterable[int] | None = None) -> dict[str, list[int]]:
        """The examples, among those in `texts`, that are nearest to each part of the range.

        No text comes twice, nor any word: one common word would fill the card.
        """
        text_of, activations = spans.input_of(self.examples), self.activations
        at_hand = np.arange(len(text_of)) if texts is None else np.flatnonzero(np.isin(text_of, list(texts)))
        down, median = at_hand[np.argsort(self.ranks[at_hand])], np.median(activations)
        candidates = {
            "top": down[(activations[down] > median) | (activations[down] == activations.max())],
            "bottom": down[(activations[down] < median) | (activations[down] == activations.min())][::-1],
            "middle": down[np.argsort(abs(2 * self.ranks[down] - len(text_of)), kind="stable")],
        }
        if self.is_sparse:  # Most of its range is 0, so the middle is that of the examples on which it fires.
            firing = down[activations[down] > 0]
            halfway = np.argsort(abs(2 * self.ranks[firing] - np.count_nonzero(activations)), kind="stable")
            candidates = {"top": firing, "middle": firing[halfway], "bottom": down[:0]}
        shown: dict[str, list[int]] = {part: [] for part in candidates}
        seen: set[int | str] = set()
        for part, examples in candidates.items():
            for example in examples:
                if len(shown[part]) == _SHOWN[part]:
                    break
                if seen.isdisjoint(marks := (int(text_of[example]), spans.forms[self.examples[example]])):
                    shown[part].append(int(example))
                    seen.update(marks)
        return shown


def snippets_of(
    profiles: Sequence[Profile], spans: Spans, lens: "Lens", progress: Progress
) -> list[Snippets]:
    """The shaded snippets of each range, from one pass of the model over the texts that any of them needs."""
    sample = _sample(profiles, spans)
    texts, traces = sorted({*_worth_reading(profiles, spans), *sample}), {}
    progress("cards", 0, len(texts))
    for trace in lens.traces(spans, texts):
        traces[trace.text] = trace
        progress("cards", len(traces), len(texts))
    spelt = cache(lambda text: lens.speller.spelt(spans, text, traces[text].tokenised.tokens))
    probed = {text: trace.tokenised.in_examples() for text, trace in traces.items()}
    tokens = [
        token.strip() for text in texts for token in compress(in_their_words(spelt(text)), probed[text])
    ]
    everywhere = np.concatenate([traces[text].activations[probed[text]] for text in texts])
    sampled = np.concatenate([everywhere[:0], *(traces[text].activations[probed[text]] for text in sample)])

    def snippet(own: Profile, part: str, example: int) -> Snippet:
        trace = traces[int(spans.input_of(own.examples[example]))]
        return _snippet(own, example, trace, spelt(trace.text), lens.pooling, is_low=part == "bottom")

    return [
        Snippets(
            **{
                part: [snippet(own, part, example) for example in examples]
                for part, examples in own.shown(spans, texts).items()
            },
            ranked=len(own.examples),
            triggers=_triggers(tokens, everywhere[:, own.column]),
            token_fires=np.mean(sampled[:, own.column] > 0)
            if len(sampled) and own.has_threshold and not own.is_sparse
            else None,
        )
        for own in profiles
    ]


def examples_in_context(own: Profile, inputs: Inputs) -> Snippets:
    """Unshaded snippets, which need no model: each example between a little of the text around it."""
    if isinstance(inputs, Media):
        return media_snippets([own], inputs, None, no_progress)[0]
    spans = inputs.as_texts()

    def snippet(example: int) -> Snippet:
        span = int(own.examples[example])
        before, after = spans.context(span)
        before = before if len(before) <= _CONTEXT else f"…{before[-_CONTEXT:]}"
        return Snippet(
            tokens=[before, excerpt(spans.forms[span], LONGEST_SPAN), excerpt(after, _CONTEXT)],
            activations=[],
            text=int(spans.input_of(own.examples[example])),
            example=(1, 2) if before or after else None,
            value=own.values[example],
            activation=float(own.activations[example]),
            rank=own.ranks[example] + 1,
        )

    parts = {part: list(map(snippet, examples)) for part, examples in own.shown(spans).items()}
    return Snippets(**parts, ranked=len(own.examples))


def media_snippets(
    profiles: Sequence[Profile], media: Media, lens: "MediaLens | None", progress: Progress
) -> list[Snippets]:
    """Thumbnails from across each range. With a lens, they show where the dimension fires."""
    inputs, firings = sorted(_worth_reading(profiles, media)) if lens else None, {}
    if lens and inputs:
        for number, firing in zip(inputs, lens.firings(media, inputs), strict=True):
            firings[number] = firing
            progress("cards", len(firings), len(inputs))

    def snippets(own: Profile) -> Snippets:
        shown = own.shown(media, inputs)
        numbers = {each: int(media.input_of(own.examples[each])) for part in shown.values() for each in part}
        levels = _levels(
            {each: firings[at].activations[own.column] for each, at in numbers.items() if lens}, own
        )

        def snippet(example: int) -> Snippet:
            span, number = int(own.examples[example]), numbers[example]
            return Snippet(
                tokens=[media.preview(span)],
                activations=[],
                text=number,
                value=own.values[example],
                activation=float(own.activations[example]),
                rank=own.ranks[example] + 1,
                **thumbnail(media, span, firings[number].seen if lens else None, levels.get(example)),
            )

        return Snippets(
            **{name: list(map(snippet, part)) for name, part in shown.items()}, ranked=len(own.examples)
        )

    return list(map(snippets, profiles))


def _levels(activations: Mapping[int, NDArray[np.float32]], own: Profile) -> dict[int, NDArray[np.floating]]:
    """The activations on one scale for the whole card, from −1 to 1. A few outliers do not set it."""
    if not activations:
        return {}
    pooled = np.concatenate(list(activations.values()))
    usual = min(np.median(pooled), 0) if own.has_threshold else np.median(pooled)
    reach = np.quantile(abs(pooled - usual), 0.995) or np.ptp(pooled) or 1
    return {example: ((each - usual) / reach).clip(-1, 1) for example, each in activations.items()}


def _worth_reading(profiles: Sequence[Profile], spans: Inputs) -> set[int]:
    """The texts to reread: the most extreme ones of the earliest dimensions, until the allowance is spent.

    A later dimension still finds high and low examples among those. A sparse feature would not, so it gets its own.
    """
    examples = np.unique(np.concatenate([own.examples for own in profiles]))
    per_text = len(examples) / len(np.unique(spans.input_of(examples)))
    allowance = min(_MOST_READ, max(_SHARE_READ * spans.input_count, _EXAMPLES_READ / per_text))
    lateness = {"top": 1, "bottom": 3, "middle": 9}
    wishes = sorted(
        (
            (own.place + 1) * (turn + 1) * lateness[part],
            int(spans.input_of(own.examples[example])),
            own.is_sparse,
        )
        for own in profiles
        for part, shown in own.shown(spans).items()
        for turn, example in enumerate(shown)
    )
    texts = {int(spans.input_of(examples[0]))} if not wishes else set()
    for _, text, is_sparse in wishes:
        if is_sparse or len(texts) < allowance:
            texts.add(text)
    return texts


def _sample(profiles: Sequence[Profile], spans: Spans) -> list[int]:
    """A random sample of texts, on which to count how often a neuron fires.

    A mean over a whole text cannot tell that.
    """
    if len(spans) > spans.input_count or not any(own.has_threshold and not own.is_sparse for own in profiles):
        return []
    texts = np.unique(spans.input_of(np.concatenate([own.examples for own in profiles])))
    return np.random.default_rng(0).permutation(texts)[:_SAMPLED_TEXTS].tolist()


def _snippet(
    own: Profile, example: int, trace: "Trace", tokens: list[str], pooling: str, *, is_low: bool
) -> Snippet:
    """The sub-tokens around the example's peak, which is sought only among those that the probe read."""
    activations = trace.activations[:, own.column]
    text, span = trace.tokenised, own.examples[example]
    first, stop = text.ranges[span - text.first_span]
    read = [at for pooled, low, high, _ in text.pooled(pooling) if pooled == span for at in range(low, high)]
    read = [at for at in read if at >= text.preamble] or [text.preamble]
    peak = read[np.argmin(activations[read]) if is_low else np.argmax(activations[read])]
    start = max(text.preamble, min(peak - _MOST_TOKENS // 2, len(tokens) - _MOST_TOKENS))
    while start > text.preamble and not tokens[start]:  # An empty sub-token is the rest of a character.
        start -= 1
    end = min(start + _MOST_TOKENS, len(tokens))
    return Snippet(
        tokens=tokens[start:end],
        activations=[float(f"{each:.6g}") for each in activations[start:end].tolist()],
        text=trace.text,
        start=start,
        rest=len(tokens) - end,
        example=None if stop - first == len(tokens) else (max(first, start) - start, min(stop, end) - start),
        value=own.values[example],
        activation=own.activations[example],
        rank=own.ranks[example] + 1,
    )


def in_their_words(tokens: list[str]) -> list[str]:
    """Each sub-token with the part of its word that comes before it, since "ty" says less than "tasty"."""
    words = tokens[:1]
    for token in tokens[1:]:
        goes_on = _WITHIN_A_WORD.fullmatch(words[-1][-1:] + token[:1]) and len(words[-1]) < _LONGEST_WORD
        words.append(words[-1] + token if goes_on or not token else token)
    return words


def _triggers(tokens: list[str], activations: NDArray[np.floating]) -> list[str]:
    """The sub-tokens whose activation is at least half way from the median to the highest, highest first."""
    median, highest = np.median(activations), activations.max()
    high = np.flatnonzero(activations > (median + highest) / 2)
    ordered = dict.fromkeys(tokens[place] for place in high[np.argsort(-activations[high], kind="stable")])
    return list(filter(None, ordered))[:_TRIGGERS]


_VOCABULARY, _BRIEF_CARDS = 10, 5
# Part of the key of remembered cards. Raise it when what a card shows of the model changes.
_VERSION = 5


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
            before, on_test = (aurocs(activations[part], labels[part], values) for part in (learnt, test))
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
    group_of, labels = (
        (np.concatenate(groups) if groups else texts)[scored],
        np.concatenate([part.labels for part in task.parts])[scored],
    )
    # A group of one value is one observation. Within one of several values, such as a speaker, each example is.
    is_mixed = conflicting(group_of, labels) & (result.unit != "word")
    independent = np.count_nonzero(is_mixed) + len(np.unique(group_of[~is_mixed]))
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
