"""Labelled vectors, held by reference so that a memory-mapped dataset is never copied, and the kind of their label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from probing.devices import chunks, in_threads
from probing.errors import DimprobeError
from probing.progress import Progress, no_progress
from probing.schema.curves import Curves
from probing.schema.probe_request import ProbeOptions
from probing.stats.intervals import Floats
from probing.stats.scores import Scores

# Anything larger could overflow once squared.
_LARGEST = 1e100
OUTLIER = 10
"""An example is an outlier if its largest number is this many times the median example's."""
_BY_EXAMPLE = ("labels", "groups", "folds", "numbers")


@dataclass(frozen=True)
class Extent:
    """The largest absolute activation of each example, and the range of each dimension."""

    sizes: Floats  # (examples,) each one's largest absolute number
    lowest: Floats  # (width,)
    highest: Floats  # (width,)

    @property
    def varies(self) -> NDArray[np.bool_]:
        return self.highest > self.lowest


@dataclass(frozen=True)
class Shortlist:
    """The dimensions that the prefilter kept of a wide search. The vectors have a column for each."""

    dimensions: NDArray[np.int64]  # (columns,) ascending
    passed: NDArray[np.bool_]  # (folds + 1, columns)
    """Row f marks what passed the prefilter without fold f. The last row marks what passed it on all the folds."""
    kept_at_random: NDArray[np.bool_]  # (columns,)
    """Columns drawn at random from the whole search, for the controls."""
    constant_dimensions: int

    @property
    def size(self) -> int:
        return int(self.passed[-1].sum())


@dataclass(frozen=True)
class Examples:
    """Example `i` is the vector `vectors[rows[i]]` with the value `labels[i]`. Rows may repeat."""

    vectors: Any  # (any number of rows, width) floats: an array, a memory map or a CSR matrix
    rows: NDArray[np.int64]  # (examples,)
    labels: NDArray[np.int64]  # (examples,) indices into the values
    name: str = "given"
    """What messages call these examples."""
    groups: NDArray[np.int64] | None = None  # (examples,)
    """Examples with the same group number are held out together. None for running text, which is cut into runs."""

    shortlist: Shortlist | None = None
    folds: NDArray[np.int64] | None = None  # (examples,)
    """With a shortlist, the folds that the prefilter used. Inner cross-validation must use the same."""
    numbers: Floats | None = None  # (examples,)
    """The label, if it is a number. `labels` then says in which of a few ranges each lies."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return self.vectors.shape[1]

    @property
    def quantities(self) -> Floats:
        """`numbers`, for callers that know that the label is a number."""
        assert self.numbers is not None, "The label is not a number."
        return self.numbers

    @property
    def is_sparse(self) -> bool:
        return sparse.issparse(self.vectors)

    @property
    def cells_per_row(self) -> float:
        """How many numbers an example stores, on average."""
        return self.vectors.nnz / self.vectors.shape[0] if self.is_sparse else self.width

    @property
    def dimensions(self) -> NDArray[np.int64]:
        """The dimension that each column holds."""
        return self.shortlist.dimensions if self.shortlist else np.arange(self.width)

    def places(self, dimensions: list[int]) -> list[int]:
        """The columns that hold these dimensions."""
        if not self.shortlist:
            return dimensions
        places = np.searchsorted(self.dimensions, dimensions)
        assert np.array_equal(self.dimensions[places], dimensions), "A dimension that is used was not kept."
        return places.tolist()

    def columns(self, dimensions: list[int]) -> Floats:
        """The examples on these dimensions only: (examples, dimensions)."""
        places = self.places(dimensions)
        if self.is_sparse:
            return self.vectors[:, places][self.rows].toarray().astype(np.float64)
        return self.vectors[self.rows[:, None], places].astype(np.float64)

    def matrix(self) -> Any:
        """A copy of the examples' vectors: a CSR array if they are sparse."""
        if not self.is_sparse:
            return np.asarray(self.vectors[self.rows])
        matrix = sparse.csr_array(self.vectors[self.rows])
        matrix.sum_duplicates()
        return matrix

    def block(self, examples: NDArray[np.int64] | slice) -> NDArray[np.floating]:
        """A dense copy of these examples' vectors."""
        block = self.take(examples).matrix()
        return block.toarray() if self.is_sparse else block

    @cached_property
    def extent(self) -> Extent:
        """The extent, from one pass over the vectors. Raises if any is not finite."""
        _, firsts, copies = np.unique(self.rows, return_index=True, return_inverse=True)

        def measure(chunk: slice) -> tuple[Any, ...]:
            block = self.take(firsts[chunk]).matrix()
            # NumPy has no fast arithmetic in float16.
            block = block.astype(np.result_type(block.dtype, np.float32), copy=False)
            with np.errstate(invalid="ignore"):
                found = block.max(1), block.min(1), block.min(0), block.max(0)
            top, bottom, lowest, highest = (each.toarray() if self.is_sparse else each for each in found)
            return np.maximum(top, -bottom), lowest, highest

        sizes, lowest, highest = [], np.full(self.width, np.inf), np.full(self.width, -np.inf)
        for size, low, high in in_threads(measure, chunks(len(firsts), self.cells_per_row, 2**20)):
            sizes.append(size)
            lowest, highest = np.minimum(lowest, low), np.maximum(highest, high)
        extent = Extent(np.concatenate(sizes, dtype=np.float64)[copies], lowest, highest)
        for example in np.flatnonzero(~(extent.sizes < _LARGEST))[:1]:
            vector = self.block(np.array([example]))[0].astype(np.float64)
            dimension = (abs(vector) < _LARGEST).argmin()
            raise DimprobeError(
                f"Row {self.rows[example]} of the {self.name} vectors holds {vector[dimension]} in dimension "
                f"{dimension}. Vectors must be finite: remove that row or compute it again."
            )
        return extent

    @property
    def varying(self) -> NDArray[np.int64]:
        """The dimensions that are not constant, and so can be selected."""
        return self.dimensions[self.extent.varies]

    def candidates(self, without_fold: int | None = None) -> NDArray[np.bool_]:
        """The columns that a fit may select. The prefilter selects too, so it must not have seen the held-out fold."""
        if not self.shortlist:
            return self.extent.varies
        return self.extent.varies & self.shortlist.passed[-1 if without_fold is None else without_fold]

    @property
    def constant_dimensions(self) -> int:
        return self.shortlist.constant_dimensions if self.shortlist else self.width - len(self.varying)

    def in_random_order(self, generator: np.random.Generator) -> list[int]:
        """The dimensions that vary, shuffled. Of a shortlist, only those that were kept at random."""
        fair = self.extent.varies & (self.shortlist.kept_at_random if self.shortlist else True)
        return generator.permutation(self.dimensions[fair]).tolist()

    def take(self, chosen: NDArray[np.int64] | NDArray[np.bool_] | slice) -> "Examples":
        given = (name for name in ("rows", *_BY_EXAMPLE) if getattr(self, name) is not None)
        return replace(self, **{name: getattr(self, name)[chosen] for name in given})


def check_learnable(train: Examples, dev: Examples) -> None:
    extents = [part.extent for part in (train, dev) if len(part)]  # Refuses vectors that are not finite.
    if not extents[0].varies.any():
        raise DimprobeError(
            "Every dimension is constant over train. Check the vectors, or try another layer."
        )


def outlier_size(train: Examples) -> float:
    sizes = train.extent.sizes
    return OUTLIER * float(np.median(sizes[sizes > 0]))


def sums_by_value(parts: Sequence[Examples]) -> tuple[Floats, Floats, Floats]:
    """Each value's count (values, 1) and sum (values, width), and the sum of all squares (width,)."""
    counts = np.bincount(np.concatenate([part.labels for part in parts])).astype(np.float64)
    sums, squares = np.zeros((len(counts), parts[0].width)), np.zeros(parts[0].width)
    for part, value in product(parts, range(len(counts))):
        own = part.take(part.labels == value)
        for chunk in chunks(len(own), own.cells_per_row):
            block = own.take(chunk).matrix().astype(np.float64)
            sums[value] += block.sum(0)
            squares += (block * block).sum(0)
    return counts[:, None], sums, squares


def joined(parts: Sequence[Examples], chosen: NDArray[np.int64]) -> Examples:
    """The examples at these ascending indices into the concatenation of the parts."""
    starts = np.cumsum([0, *map(len, parts)])
    parts = [
        part.take(chosen[(a <= chosen) & (chosen < b)] - a)
        for part, a, b in zip(parts, starts, starts[1:], strict=False)
    ]
    vectors, rows = parts[0].vectors, np.concatenate([part.rows for part in parts])
    if any(part.vectors is not vectors for part in parts):
        vectors, rows = _stacked(parts), np.arange(len(rows))
    given = (name for name in _BY_EXAMPLE if getattr(parts[0], name) is not None)
    in_all: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in given}
    return Examples(vectors, rows, shortlist=parts[0].shortlist, **in_all)


def _stacked(parts: Sequence[Examples]) -> Any:
    if parts[0].is_sparse:
        return sparse.vstack([part.matrix() for part in parts])
    kind = np.result_type(*(part.vectors.dtype for part in parts))
    stacked = np.empty((sum(map(len, parts)), parts[0].width), kind)
    for part, room in zip(parts, np.split(stacked, np.cumsum([len(part) for part in parts])), strict=False):

        def fill(chunk: slice, part: Examples = part, room: Any = room) -> None:
            room[chunk] = part.block(chunk)

        list(in_threads(fill, chunks(*room.shape)))
    return stacked


@dataclass(frozen=True)
class Outline:
    """Each value's Gaussian, for drawing contours. It is not calibrated."""

    means: Floats  # (values, dimensions)
    covariances: Floats  # (values, dimensions, dimensions)
    unmap: Callable[[Floats], Floats] | None = None
    """Maps points back to the model's units, if the Gaussians were fitted to squashed dimensions."""


class Fit(Protocol):
    """An estimator's fit to all the dimensions."""

    @property
    def device(self) -> str: ...

    @property
    def settings(self) -> dict[str, float]:
        """The hyperparameters that were used, whether given or chosen by cross-validation."""

    def marginal(self, dimensions: list[int]) -> Any:
        """The probe on these dimensions alone."""

    def outline(self, dimensions: list[int]) -> Outline | None: ...


class Target(Protocol):
    """A kind of label, classes or a number. Selection, the checks and the pipeline treat both through this."""

    @property
    def values(self) -> list[Any]:
        """The classes, which `Examples.labels` index. A numeric label has none."""

    def check_test(self, test: Examples) -> None:
        """Refuse examples on which no score would mean anything."""

    def learn(
        self, train: Examples, dev: Examples, options: ProbeOptions, progress: Progress = no_progress
    ) -> tuple[Fit, Any]:
        """The fit to all the dimensions, and the probe on those selected. The test split is never seen."""

    def score(self, probe: Any, examples: Examples) -> Scores: ...

    def responses(self, examples: Examples) -> Floats:
        """What a baseline's ridge regression is fitted to: (examples, outputs)."""

    def calibrated(self, outputs: Floats, examples: Examples) -> Callable[[Floats, Examples], Scores]:
        """Calibrate that regression on held-out outputs, and return a function that scores its other outputs."""

    def cautions(self, fitted: "Fitted", options: ProbeOptions) -> list[str]:
        """What the reader of this selection should know."""

    def details(self, fitted: "Fitted") -> dict[str, Any]:
        """The fields of a result that only this kind of label has."""


@dataclass(frozen=True)
class Splits:
    """Everything that a probe sees."""

    target: Target
    train: Examples
    dev: Examples
    test: Examples

    @property
    def parts(self) -> tuple[Examples, Examples, Examples]:
        return self.train, self.dev, self.test


@dataclass(frozen=True)
class Fitted:
    """A selection, with the fit behind it, which may hold gigabytes."""

    splits: Splits
    model: Fit
    probe: Any
    scores: Scores
    """The scores on test or, with folds, on every example by the probe that was selected without it."""
    curves: Curves

    @property
    def dimensions(self) -> list[int]:
        return self.probe.dimensions
