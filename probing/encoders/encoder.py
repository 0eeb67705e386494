"""What every source of vectors is, and gives."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from probing.errors import DimprobeError

Sentences = Sequence[Sequence[str]]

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


LayerRequest = list[int] | Literal["last", "all"]


def resolve_layers(request: LayerRequest, available: list[int], model: str) -> list[int]:
    """The layers asked for, in ascending order. `available` is ascending too."""
    if request == "last":
        return available[-1:]
    if request == "all":
        return available
    if unknown := sorted(set(request) - set(available)):
        raise DimprobeError(
            f"{model} has no layer {', '.join(map(str, unknown))}. {_describe(available)}.", field="layers"
        )
    return sorted(set(request))


def _describe(available: list[int]) -> str:
    first, last = available[0], available[-1]
    if first == last:
        return f"Its only layer is {first}"
    if last - first + 1 == len(available):
        return f"Its layers are {first} to {last}"
    return f"Its layers are {', '.join(map(str, available))}"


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


@contextmanager
def file_errors_explained(model: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DimprobeError(
            f"Could not use {model}: {error}. Check that the model can be read, and that the cache "
            "(DIMPROBE_CACHE) can be written and has space.",
            field="model",
        ) from error
