"""Cutting sentences into inputs that fit the model, and packing those into batches of like length."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

from probing.encoders.hf.subtokens import WordTokenizer


@dataclass(frozen=True)
class Window:
    """One input to the model, and the run of words that take their vectors from it."""

    tokens: list[int]
    first_word: int
    """Counted through the whole text."""
    bounds: list[int]
    """Word `first_word + i` is `tokens[bounds[i]:bounds[i + 1]]`."""

    @property
    def words(self) -> int:
        return len(self.bounds) - 1


def windows(words: Sequence[list[int]], first_word: int, tokenizer: WordTokenizer) -> Iterator[Window]:
    """One window for a sentence that fits, given as each word's sub-tokens; overlapping ones otherwise.

    They are cut between words, and give each word about a quarter of a window or more on either side.
    """
    capacity = tokenizer.capacity or sum(map(len, words))
    words = [word[:capacity] for word in words]
    offsets = [0, *accumulate(map(len, words))]
    margin = capacity // 4
    start = 0
    while start < len(words) and offsets[-1]:
        left = bisect_left(offsets, max(offsets[start] - margin, offsets[start + 1] - capacity))
        right = bisect_right(offsets, offsets[left] + capacity) - 1
        stop = right
        if right < len(words):
            stop = max(start + 1, bisect_right(offsets, offsets[right] - margin) - 1)
        shift = len(tokenizer.opening) - offsets[left]
        if offsets[stop] > offsets[start]:
            yield Window(
                tokens=[*tokenizer.opening, *chain.from_iterable(words[left:right]), *tokenizer.closing],
                first_word=first_word + start,
                bounds=[offset + shift for offset in offsets[start : stop + 1]],
            )
        start = stop


def pack(inputs: list[Window], max_tokens: int, max_padding: float) -> list[list[Window]]:
    """Batches of at most `max_tokens`, padding included, the longest inputs first."""
    batches: list[list[Window]] = []
    real = 0
    for window in sorted(inputs, key=lambda window: len(window.tokens), reverse=True):
        real += len(window.tokens)
        padded = (len(batches[-1]) + 1) * len(batches[-1][0].tokens) if batches else 0
        if batches and padded <= max_tokens and padded - real <= max_padding * padded:
            batches[-1].append(window)
        else:
            batches.append([window])
            real = len(window.tokens)
    return batches
