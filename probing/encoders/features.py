"""The vectors that one search sees: the columns of its sites side by side, for the examples of a task."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from probing.data.dataset import SPLITS, Task
from probing.encoders.addresses import Layout
from probing.encoders.encoder import Encoder, Site, Vectors
from probing.probe.classes.target import Classes
from probing.probe.examples import Examples, Shortlist
from probing.probe.numbers.target import Numbers
from probing.probe.target import Splits, Target
from probing.probe.threads import chunks, in_threads
from probing.progress import Progress

_MOST_CELLS_IN_MEMORY = 2**28


def target_of(task: Task) -> Target:
    return Numbers(task.values) if task.is_numeric else Classes(task.values)


@dataclass(frozen=True)
class Features:
    layout: Layout
    vectors: Vectors
    """At each site that is read, all its columns or those that it names."""
    shortlists: Mapping[str, tuple[Shortlist, NDArray[np.int64]]] = field(default_factory=dict)
    """In a search too wide to keep, by task: its shortlist, and the folds of train and dev that screened it."""

    def splits(self, task: Task) -> Splits:
        """The task's vectors, example for example."""
        shortlist, folds = self.shortlists[task.digest] if self.shortlists else (None, None)
        rows, matrix = (
            np.concatenate([self.vectors.row_of_span[part.spans] for part in task.parts]),
            self.matrix,
        )
        if shortlist or matrix is None:
            rows, matrix = np.arange(len(rows)), self.read(rows, shortlist.dimensions if shortlist else None)
        ends = np.cumsum([len(task.train.spans), len(task.dev.spans)])
        dealt = [None] * 3 if folds is None else [*np.split(folds, ends[:1]), None]
        parts = (
            Examples(matrix, own, part.labels, name, part.groups, shortlist, fold_of, part.numbers)
            for own, part, name, fold_of in zip(np.split(rows, ends), task.parts, SPLITS, dealt, strict=True)
        )
        return Splits(target_of(task), *parts)

    def read(
        self, rows: NDArray[np.int64], dimensions: NDArray[np.int64] | None = None
    ) -> NDArray[np.floating]:
        """A dense copy: (rows, dimensions), by default all of them."""
        dimensions = np.arange(self.layout.width) if dimensions is None else dimensions
        if self.is_sparse:
            return self.matrix[:, dimensions][rows].toarray()
        pieces = []
        for site, array in self.vectors.at.items():
            start = self.layout.starts[replace(site, columns=None)]
            held = start + np.array(site.columns or range(array.shape[1]))
            places = np.flatnonzero(np.isin(dimensions, held))
            pieces.append((array, places, np.searchsorted(held, dimensions[places])))
        assert sum(len(places) for _, places, _ in pieces) == len(dimensions), (
            "A dimension that is used was not kept."
        )
        matrix = scratch_matrix((len(rows), len(dimensions)), np.result_type(*self.vectors.at.values()))

        def fill(chunk: slice) -> None:
            for array, places, columns in pieces:
                matrix[chunk, places] = array[rows[chunk]].take(columns, axis=1)

        list(in_threads(fill, chunks(len(rows), len(dimensions), 2**20)))
        return matrix

    @property
    def is_sparse(self) -> bool:
        return any(map(sparse.issparse, self.vectors.at.values()))

    @cached_property
    def matrix(self) -> Any:
        """Every row and column, unless that would take a dense copy."""
        arrays = list(self.vectors.at.values())
        if len(self.layout.sites) == 1:
            return arrays[0]
        return sparse.hstack(arrays, "csr") if self.is_sparse else None


def features_at(
    encoder: Encoder,
    sites: Sequence[Site],
    encode: Callable[[Sequence[Site]], Vectors],
    choose: Callable[[Layout], NDArray[np.int64]],
    progress: Progress,
) -> tuple[Features, NDArray[np.int64]]:
    """Features that hold the chosen dimensions, and those. An encoder that can leave out the others does."""
    if widths := encoder.widths(sites, progress):
        chosen = choose(layout := Layout(widths, encoder.namer))
        return Features(layout, encode(layout.narrowed(chosen))), chosen
    vectors = encode(sites)
    layout = Layout({site: vectors.at[site].shape[1] for site in sites}, encoder.namer)
    return Features(layout, vectors), choose(layout)


def scratch_matrix(shape: tuple[int, int], dtype: Any) -> NDArray[Any]:
    """On disk if it is large, like the vectors that it is made from."""
    if shape[0] * shape[1] <= _MOST_CELLS_IN_MEMORY:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)
