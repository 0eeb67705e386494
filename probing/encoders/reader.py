"""The vectors that one search sees, taken from an encoder or its cache without keeping every column.

A prefiltered search is read in one of three ways, which give the same shortlist:

    small, or already cached     every column is kept, as for a search of one site
    up to a few gigabytes        every column of the examples is cached until the shortlist is copied out
    larger                       a sample gives running sums, and a second pass reads only the shortlist
"""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from probing.data.dataset import SPLITS, Task
from probing.data.inputs import Inputs
from probing.devices import blas, chunks, in_threads, may_have_gpu
from probing.encoders.cache import Entry, cached_vectors, size_limit, stored_vectors
from probing.encoders.encoder import NO_SUBTOKEN, NO_VECTOR, Encoder, Layout, Site, Vectors
from probing.encoders.hf.transformer import Transformer
from probing.io.disk import cache_folder, remembered
from probing.probe.classes.target import Classes
from probing.probe.examples import Examples, Shortlist, Splits, Target, joined
from probing.probe.numbers.fitting import Numbers
from probing.probe.prefilter import SHORTLIST, Prefilter, RunningSums, passing
from probing.progress import Progress

_MOST_CELLS_IN_MEMORY = 2**28


def target_of(task: Task) -> Target:
    return Numbers(task.values) if task.is_numeric else Classes(task.values)


@dataclass(frozen=True)
class Features:
    layout: Layout
    vectors: Vectors
    """The vectors at each site that is read: all its columns, or those that the site names."""
    shortlists: Mapping[str, tuple[Shortlist, NDArray[np.int64]]] = field(default_factory=dict)
    """For a prefiltered search, each task's shortlist and the folds that the prefilter used, by the task's digest."""

    def splits(self, task: Task) -> Splits:
        """The task's examples with their vectors."""
        shortlist, folds = self.shortlists[task.digest] if self.shortlists else (None, None)
        rows = np.concatenate([self.vectors.row_of_span[part.spans] for part in task.parts])
        matrix = self.matrix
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
        """The whole matrix, or None if joining the sites would take a dense copy."""
        arrays = list(self.vectors.at.values())
        if len(self.layout.sites) == 1:
            return arrays[0]
        return sparse.hstack(arrays, "csr") if self.is_sparse else None


def layout_of(encoder: Encoder, sites: Sequence[Site], progress: Progress) -> Layout:
    """The layout of a Hugging Face model's sites, without reading any text."""
    return Layout(
        encoder.widths(sites, progress) or cast(Transformer, encoder).sae_widths(sites, progress),
        encoder.namer,
    )


def features_at(
    encoder: Encoder,
    sites: Sequence[Site],
    encode: Callable[[Sequence[Site]], Vectors],
    choose: Callable[[Layout], NDArray[np.int64]],
    progress: Progress,
) -> tuple[Features, NDArray[np.int64]]:
    """Features that hold the dimensions that `choose` picks, and those dimensions. Others are not read if possible."""
    if widths := encoder.widths(sites, progress):
        chosen = choose(layout := Layout(widths, encoder.namer))
        return Features(layout, encode(layout.narrowed(chosen))), chosen
    vectors = encode(sites)
    layout = Layout({site: vectors.at[site].shape[1] for site in sites}, encoder.namer)
    return Features(layout, vectors), choose(layout)


def scratch_matrix(shape: tuple[int, int], dtype: Any) -> NDArray[Any]:
    """An uninitialised matrix, which is a temporary file if it is large."""
    if shape[0] * shape[1] <= _MOST_CELLS_IN_MEMORY:
        return np.empty(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)


KEPT_WHOLE_BYTES, HELD_BYTES = 200 * 10**6, 2 * 10**9
_KEPT_AT_RANDOM = 256
# Part of a cached shortlist's key. Raise it when the prefilter changes.
_PREFILTER_VERSION = 1


class Reader:
    """`searches` lists the sites of each selection. A joint search of more than `widest` columns is prefiltered."""

    def __init__(
        self,
        encoder: Encoder,
        spans: Inputs,
        searches: Sequence[Sequence[Site]],
        widest: int,
        progress: Progress,
    ) -> None:
        self.encoder, self._spans, self._progress = encoder, spans, progress
        self._sites = sites = [site for search in searches for site in search]
        may_prefilter = len(sites) > len(searches) and not sites[0].sae
        self._whole = stored_vectors(encoder, spans, sites) if may_prefilter else None
        widths = encoder.widths(sites, progress) if may_prefilter and not self._whole else None
        width = sum(widths.values()) if widths else 0
        if not widths or width <= widest or 4 * width * len(spans) <= KEPT_WHOLE_BYTES:
            self._whole = self._whole or cached_vectors(encoder, spans, sites, progress)
            widths = {site: array.shape[1] for site, array in self._whole.at.items()}
        self.layouts = [Layout({site: widths[site] for site in search}, encoder.namer) for search in searches]
        self.is_prefiltered = may_prefilter and self.layouts[0].width > widest

    def without_vectors(self) -> tuple[NDArray[np.bool_], str]:
        """A mask of the spans that have no vector, and the reason."""
        if self._whole:
            return self._whole.row_of_span == NO_VECTOR, self._whole.coverage.missing_reason
        return np.isin(np.arange(len(self._spans)), self._model.without_subtokens(self._spans)), NO_SUBTOKEN

    def features(self, tasks: Sequence[Task], named: Iterable[int], k: int, seed: int) -> list[Features]:
        """The features of each search.

        A prefiltered one serves only these tasks, and always keeps the `named` dimensions.
        """
        if self._whole and not self.is_prefiltered:
            return [Features(layout, self._whole.of(layout.sites)) for layout in self.layouts]
        (layout,), encoder, sites = self.layouts, self.encoder, self._sites
        examples = np.unique(np.concatenate([part.spans for task in tasks for part in task.parts]))
        needed = self._spans.wanting(examples)
        fits = 4 * layout.width * len(examples) <= self._room_to_hold()
        prefilters = {task.digest: self._prefilter(task) for task in tasks}

        @cache
        def prefiltered() -> dict[str, dict[str, Any]]:
            held = self._whole or (cached_vectors(encoder, needed, sites, self._progress) if fits else None)
            return dict(zip(prefilters, self._shortlists(list(prefilters.values()), held), strict=True))

        generator = np.random.default_rng(seed)
        kept_at_random = generator.permutation(layout.width)[: max(_KEPT_AT_RANDOM, 2 * k)]
        always = np.union1d(kept_at_random, np.fromiter(named, np.int64))
        entry, shortlists = Entry.of(encoder, self._spans, sites), {}
        for digest, prefilter in prefilters.items():
            question = [
                "shortlist",
                _PREFILTER_VERSION,
                SHORTLIST,
                entry.folder.name,
                [site.layer for site in sites],
                digest,
            ]
            found = remembered(question, lambda: prefiltered()[digest])  # noqa: B023 (called at once)
            kept = np.union1d(found["passed"], always)
            passed = np.stack([np.isin(kept, each) for each in found["passed"]])
            shortlists[digest] = (
                Shortlist(kept, passed, np.isin(kept, kept_at_random), found["constant"]),
                prefilter.folds,
            )
        if self._whole:
            return [Features(layout, self._whole, shortlists)]
        narrowed = layout.narrowed(
            np.concatenate([shortlist.dimensions for shortlist, _ in shortlists.values()])
        )
        held = stored_vectors(encoder, needed, sites)
        vectors = cached_vectors(encoder, needed, narrowed, self._progress, wider=held)
        if held:
            Entry.of(encoder, needed, sites).remove()
        return [Features(layout, vectors, shortlists)]

    @property
    def _model(self) -> Transformer:
        """The encoder, which is a transformer wherever the vectors are not kept whole."""
        return cast(Transformer, self.encoder)

    def _room_to_hold(self) -> int:
        """The most bytes that may lie in the cache for a while, to save a second pass of the model."""
        # A disk keeps up with a CPU, but a GPU runs the model again sooner than it writes everything.
        on_gpu = may_have_gpu(getattr(self.encoder, "device", "cpu"))
        free = shutil.disk_usage(next(filter(Path.exists, (cache_folder(), *cache_folder().parents)))).free
        return min(HELD_BYTES if on_gpu else 4 * HELD_BYTES, size_limit() // 2, free // 2)

    def _prefilter(self, task: Task) -> Prefilter:
        parts = [
            Examples(None, part.spans, part.labels, groups=part.groups) for part in (task.train, task.dev)
        ]
        examples = joined(parts, np.arange(sum(map(len, parts))))
        # Each text gets one random priority, so that all the tasks sample the same few texts.
        priorities = np.random.default_rng(0).random(self._spans.input_count)[
            self._spans.input_of(examples.rows)
        ]
        return Prefilter.of(examples, priorities)

    def _shortlists(self, prefilters: list[Prefilter], held: Vectors | None) -> Iterable[dict[str, Any]]:
        weights = sparse.hstack([prefilter.weights(len(self._spans)) for prefilter in prefilters], "csr")
        sums, first_cell = self._sums(weights, self._sites, held), 0
        for prefilter in prefilters:
            shares = np.hstack([prefilter.shares(each, first_cell) for each in sums])
            first_cell += prefilter.cells
            yield {"passed": passing(shares), "constant": int(np.count_nonzero(shares[-1] == -1))}

    def _sums(self, weights: Any, sites: Sequence[Site], held: Vectors | None) -> list[RunningSums]:
        if not held:
            return self._model.sums(self._spans, sites, weights, self._progress)
        spans = np.unique(weights.nonzero()[0])
        rows, dense = held.row_of_span[spans], weights[spans].toarray().T

        def summed(site: Site) -> RunningSums:
            running, array = RunningSums(), held.at[site]
            for chunk in chunks(len(rows), array.shape[1], 2**19):
                running.add(
                    dense[:, chunk], array[rows[chunk]].astype(np.result_type(array, np.float32), copy=False)
                )
            return running

        with blas().limit(limits=1):
            return list(in_threads(summed, sites))
