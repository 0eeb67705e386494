"""What every source of vectors gives."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NO_VECTOR = -1


@dataclass(frozen=True)
class Embedding:
    """The vectors of a corpus. Word `i` at layer `n` is `layers[n][row_of_word[i]]`.

    With static vectors the words of one form share a row, and the only layer is 0.
    """

    layers: Mapping[int, NDArray[np.floating]]  # (rows, width) each, often memory-mapped
    row_of_word: NDArray[np.int64]  # (words,) NO_VECTOR where the model has none
    revision: str
    """The model's commit, or a hash of its files."""
    missing_reason: str = "no vector"
    """Why a word would have no vector, as the result's count of skipped words names it."""
    notes: tuple[str, ...] = ()
