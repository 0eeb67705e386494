"""Cutting texts into inputs that fit the model, packing those into batches, and pooling what comes out."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from probing.encoders.hf.network import Network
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


@dataclass(frozen=True)
class Batch:
    """Windows as tensors. Word `i` is the mean of the tokens `pooled[starts[i]:starts[i + 1]]`."""

    windows: list[Window]
    tokens: Tensor  # (windows, length)
    mask: Tensor  # (windows, length)
    pooled: Tensor  # positions in the flattened tokens
    starts: Tensor  # (words,)


def collate(windows: list[Window], padding: int, pooling: str) -> Batch:
    lengths = np.array([len(window.tokens) for window in windows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.full(mask.shape, padding, dtype=np.int64)
    tokens[mask] = [token for window in windows for token in window.tokens]

    shifts = np.repeat(np.arange(len(windows)) * mask.shape[1], [window.words for window in windows])
    firsts = shifts + [bound for window in windows for bound in window.bounds[:-1]]
    ends = shifts + [bound for window in windows for bound in window.bounds[1:]]
    counts = ends - firsts if pooling == "mean" else np.minimum(ends - firsts, 1)
    if pooling == "last":
        firsts = ends - counts
    starts = np.cumsum(counts) - counts
    pooled = np.arange(counts.sum()) + np.repeat(firsts - starts, counts)
    return Batch(windows, *map(torch.from_numpy, (tokens, mask.astype(np.int64), pooled, starts)))


def word_vectors(network: Network, batch: Batch, layers: list[int], precision: str) -> list[Tensor]:
    """For each layer (words, width) in float32, on the network's device. Zero where there is no sub-token."""
    tokens, mask, pooled, starts = (
        tensor.to(network.device, non_blocking=True)
        for tensor in (batch.tokens, batch.mask, batch.pooled, batch.starts)
    )
    with _arithmetic(precision, network.device):
        states = network.hidden_states(tokens, mask, layers)
    return [embedding_bag(pooled, state.flatten(0, 1).float(), starts, mode="mean") for state in states]


@contextmanager
def _arithmetic(precision: str, device: torch.device) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
            yield
    finally:
        matmul.fp32_precision = before
