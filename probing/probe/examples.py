"""Labelled vectors, by reference, so that a memory-mapped treebank is never copied whole."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Examples:
    """Example `i` is the vector `vectors[rows[i]]` with the value `labels[i]`. Rows may repeat."""

    vectors: NDArray[np.floating]  # (any number of rows, width)
    rows: NDArray[np.int64]  # (examples,)
    labels: NDArray[np.int64]  # (examples,) indices into the values
    name: str = "given"
    """What messages call these examples."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return self.vectors.shape[1]

    def columns(self, dimensions: list[int]) -> NDArray[np.float64]:
        """The examples on these dimensions only: (examples, dimensions)."""
        return self.vectors[self.rows[:, None], dimensions].astype(np.float64)

    def take(self, chosen: NDArray[np.int64] | NDArray[np.bool_] | slice) -> "Examples":
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen])


@dataclass(frozen=True)
class Splits:
    """Everything that a probe sees."""

    values: list[Any]
    train: Examples
    dev: Examples
    test: Examples
