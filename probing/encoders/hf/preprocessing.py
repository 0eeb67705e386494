"""From any kind of input to what a model is given, and to the positions that each example pools.

A new kind of input brings a `Collator` and a `Preprocessor`. Those for texts are in `text_windows`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from probing.data.inputs import Inputs


class Piece(NamedTuple):
    """The positions `start:stop` of a window, which are pooled into an example's vector."""

    example: int
    start: int
    stop: int
    whole: int
    """How many positions the example pools in all: more, if it goes on in other windows or turns."""


@dataclass(frozen=True)
class Window:
    """One row of a batch: a whole input, or as much of a long one as the model takes."""

    content: Any
    """As the `Collator` takes it. For a text, its token ids."""
    length: int
    """How many positions the model makes of it."""
    pieces: list[Piece]


class Preprocessor(Protocol):
    """Cuts some inputs into windows, over one pass of a model."""

    @property
    def inputs(self) -> Inputs: ...

    def costs(self) -> NDArray[np.int64]:
        """For each input, roughly its work in words, by which the pass is divided into chunks."""

    def windows(self, inputs: Sequence[int]) -> list[Window]:
        """Those of these inputs that hold a wanted example."""

    def has_vector(self) -> NDArray[np.bool_]:
        """A mask of the examples that have a position to pool, once every input has been through `windows`."""

    def notes(self) -> list[str]:
        """What the user should know of how the inputs were read, likewise."""


@dataclass(frozen=True)
class Batch:
    """Which positions of a batch are pooled. Piece `i` pools `pooled[starts[i]:starts[i + 1]]`."""

    pieces: NDArray[np.int64]  # (pieces, 4) the fields of each `Piece`
    pooled: Tensor  # positions in the flattened batch
    starts: Tensor  # (pieces,)

    @classmethod
    def of(cls, windows: Sequence[Window]) -> Self:
        pieces = np.array([piece for window in windows for piece in window.pieces])
        longest = max(window.length for window in windows)
        shifts = np.repeat(np.arange(len(windows)) * longest, [len(window.pieces) for window in windows])
        counts = pieces[:, 2] - pieces[:, 1]
        starts = np.cumsum(counts) - counts
        pooled = np.arange(counts.sum()) + np.repeat(shifts + pieces[:, 1] - starts, counts)
        return cls(pieces, torch.from_numpy(pooled), torch.from_numpy(starts))
