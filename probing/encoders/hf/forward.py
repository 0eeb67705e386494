"""One batch through the model: sub-tokens in, word vectors out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from probing.encoders.hf.batches import Window
from probing.encoders.hf.network import Network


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
