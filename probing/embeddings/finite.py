"""Refusing vectors that hold NaN or infinity."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from probing.embeddings.entry import Sentences
from probing.errors import DimprobeError

_BLOCK_CELLS = 2**22


def first_bad_row(vectors: NDArray[np.floating]) -> int | None:
    """In blocks, since the vectors may be a map of a file larger than memory."""
    step = max(1, _BLOCK_CELLS // vectors.shape[1])
    for start in range(0, len(vectors), step):
        finite = np.isfinite(vectors[start : start + step])
        if not finite.all():
            return start + int(finite.all(axis=1).argmin())
    return None


def not_finite(model: str, layer: int, sentences: Sentences, word: int, remedy: str) -> DimprobeError:
    ends = list(accumulate(map(len, sentences)))
    sentence = int(np.searchsorted(ends, word, side="right"))
    form = sentences[sentence][word - ends[sentence]]
    return DimprobeError(
        f"{model} has a NaN or infinite value at layer {layer} for the word {form!r} in sentence "
        f"{sentence + 1}, and no Gaussian can be fitted to that. {remedy}",
        field="model",
    )
