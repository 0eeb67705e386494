"""The examples that a card shows from across a dimension's range: shaded texts, or thumbnails."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
import regex
from numpy.typing import NDArray

from probing.data.dataset import some_inputs
from probing.data.inputs import Inputs, Spans
from probing.data.media import Media
from probing.data.thumbnails import thumbnail
from probing.progress import Progress, no_progress
from probing.schema.cards import (
    Snippet,
    Snippets,
)
from probing.wording import excerpt

if TYPE_CHECKING:
    from probing.encoders.hf.lens import Lens, Trace
    from probing.encoders.hf.media import MediaLens


LONGEST_SPAN = 240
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
    usual = float(np.median(pooled))
    usual = min(usual, 0) if own.has_threshold else usual
    reach = float(np.quantile(abs(pooled - usual), 0.995) or np.ptp(pooled) or 1)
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
    return some_inputs(spans, np.concatenate([own.examples for own in profiles]), _SAMPLED_TEXTS).tolist()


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
