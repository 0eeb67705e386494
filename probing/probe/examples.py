"""Labelled vectors, by reference, so that a memory-mapped data set is never copied whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from probing.errors import DimprobeError
from probing.probe.threads import in_threads, spans
from probing.stats.metrics import Floats

# Anything larger could overflow once squared.
_LARGEST = 1e100
OUTLIER = 10
"""An example is an outlier if its largest number is this many times the median example's."""


@dataclass(frozen=True)
class Extent:
    sizes: Floats  # (examples,) each one's largest absolute number
    lowest: Floats  # (width,)
    highest: Floats  # (width,)

    @property
    def varies(self) -> NDArray[np.bool_]:
        return self.highest > self.lowest


@dataclass(frozen=True)
class Examples:
    """Example `i` is the vector `vectors[rows[i]]` with the value `labels[i]`. Rows may repeat."""

    vectors: Any  # (any number of rows, width) floats: an array, a memory map or a CSR matrix
    rows: NDArray[np.int64]  # (examples,)
    labels: NDArray[np.int64]  # (examples,) indices into the values
    name: str = "given"
    """What messages call these examples."""
    groups: NDArray[np.int64] | None = None  # (examples,)
    """Examples with one number are held out together, also across train and dev. None for running text."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def width(self) -> int:
        return self.vectors.shape[1]

    @property
    def is_sparse(self) -> bool:
        return sparse.issparse(self.vectors)

    @property
    def cells_per_row(self) -> float:
        """How many numbers an example stores, on average."""
        return self.vectors.nnz / self.vectors.shape[0] if self.is_sparse else self.width

    def columns(self, dimensions: list[int]) -> Floats:
        """The examples on these dimensions only: (examples, dimensions)."""
        if self.is_sparse:
            return self.vectors[:, dimensions][self.rows].toarray().astype(np.float64)
        return self.vectors[self.rows[:, None], dimensions].astype(np.float64)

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
        """From one pass over the vectors, which refuses any that are not finite."""
        _, firsts, copies = np.unique(self.rows, return_index=True, return_inverse=True)

        def measure(span: slice) -> tuple[Any, ...]:
            block = self.take(firsts[span]).matrix()
            # NumPy has no fast arithmetic in float16.
            block = block.astype(np.result_type(block.dtype, np.float32), copy=False)
            with np.errstate(invalid="ignore"):
                found = block.max(1), block.min(1), block.min(0), block.max(0)
            top, bottom, lowest, highest = (each.toarray() if self.is_sparse else each for each in found)
            return np.maximum(top, -bottom), lowest, highest

        sizes, lowest, highest = [], np.full(self.width, np.inf), np.full(self.width, -np.inf)
        for size, low, high in in_threads(measure, spans(len(firsts), self.cells_per_row, 2**20)):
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

    def take(self, chosen: NDArray[np.int64] | NDArray[np.bool_] | slice) -> "Examples":
        groups = None if self.groups is None else self.groups[chosen]
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen], groups=groups)


def outlier_size(train: Examples) -> float:
    sizes = train.extent.sizes
    return OUTLIER * float(np.median(sizes[sizes > 0]))


def joined(parts: Sequence[Examples], chosen: NDArray[np.int64]) -> Examples:
    """The examples at these ascending positions in the parts, laid end to end."""
    starts = np.cumsum([0, *map(len, parts)])
    parts = [
        part.take(chosen[(a <= chosen) & (chosen < b)] - a)
        for part, a, b in zip(parts, starts, starts[1:], strict=False)
    ]
    vectors, rows = parts[0].vectors, np.concatenate([part.rows for part in parts])
    if any(part.vectors is not vectors for part in parts):
        stack = sparse.vstack if parts[0].is_sparse else np.concatenate
        vectors, rows = stack([part.matrix() for part in parts]), np.arange(len(rows))
    groups = [part.groups for part in parts if part.groups is not None]
    labels = np.concatenate([part.labels for part in parts])
    return Examples(vectors, rows, labels, groups=np.concatenate(groups) if groups else None)


def fold_numbers(parts: Sequence[Examples], folds: int) -> NDArray[np.int64]:
    """Whole groups or, in running text, runs of each value's examples, so that neighbours stay together.

    A value that falls into one fold gets the number `folds`, and stays in every fit.
    """
    labels = np.concatenate([part.labels for part in parts])
    if groups := [part.groups for part in parts if part.groups is not None]:
        fold_of = grouped_folds(labels, np.concatenate(groups), folds)
    else:
        fold_of = np.empty(len(labels), np.int64)
        for value, count in enumerate(np.bincount(labels)):
            fold_of[labels == value] = np.arange(count) * folds // count
    spread = np.bincount(np.unique(labels * folds + fold_of) // folds)
    return np.where(spread[labels] > 1, fold_of, folds)


def grouped_folds(labels: NDArray[np.int64], groups: NDArray[np.int64], folds: int) -> NDArray[np.int64]:
    """Each example's fold. Whole groups are dealt in turn: by their rarest value, then from large to small."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    rarity = np.bincount(labels).argsort(kind="stable").argsort()
    rarest = np.full(len(sizes), len(rarity))
    np.minimum.at(rarest, group_of, rarity[labels])
    return (np.lexsort((-sizes, rarest)).argsort() % folds)[group_of]


@dataclass(frozen=True)
class Splits:
    """Everything that a probe sees."""

    values: list[Any]
    train: Examples
    dev: Examples
    test: Examples


LabelledArray = tuple[ArrayLike, ArrayLike]


def splits_from_arrays(train: LabelledArray, dev: LabelledArray, test: LabelledArray) -> Splits:
    given = {name: _checked(name, pair) for name, pair in (("train", train), ("dev", dev), ("test", test))}
    width = given["train"][0].shape[1]
    values = _distinct("train", given["train"][1])[0]
    parts = {}
    for name, (vectors, labels) in given.items():
        if vectors.shape[1] != width:
            raise DimprobeError(
                f"The {name} vectors have {vectors.shape[1]} dimensions and the train vectors {width}. "
                "Take all three splits from the same model and layer.",
                field=name,
            )
        if sparse.issparse(vectors) != sparse.issparse(given["train"][0]):
            raise DimprobeError(
                f"Of train and {name}, only one is sparse. Give both in one form.", field=name
            )
        present, inverse = _distinct(name, labels)
        if unseen := [value for value in present if value not in values]:
            raise DimprobeError(
                f"The {name} labels hold {unseen[:10]}, which train lacks: it has {values[:50]}. "
                "Remove those examples, or add some to train.",
                field=name,
            )
        codes = np.array([values.index(value) for value in present])[inverse]
        parts[name] = Examples(vectors, np.arange(len(labels)), codes, name)
    return Splits(values, **parts)


def _checked(name: str, pair: Any) -> tuple[NDArray[np.floating], NDArray[Any]]:
    try:
        vectors, labels = map(_as_array, pair)
        if vectors.dtype.kind not in "biuf":
            raise TypeError(f"the vectors are of type {vectors.dtype}")
    except (TypeError, ValueError) as error:
        raise DimprobeError(
            f"{name} must be a pair of numeric vectors and their labels, (X, y): {error}.", field=name
        ) from None
    if vectors.ndim != 2 or 0 in vectors.shape or labels.shape != vectors.shape[:1]:
        raise DimprobeError(
            f"{name} has vectors of shape {vectors.shape} and labels of shape {labels.shape}. "
            "They must be (examples, dimensions) and (examples,), and not empty.",
            field=name,
        )
    return readable(vectors), labels


def readable(vectors: Any) -> Any:
    """Anything that torch can read in place stays there: it may be a memory map of many gigabytes."""
    if vectors.dtype in (np.float16, np.float32, np.float64) and min(getattr(vectors, "strides", [0])) >= 0:
        return vectors
    return vectors.astype(np.float64)


def _as_array(data: Any) -> Any:
    if sparse.issparse(data):
        return sparse.csr_array(data)
    if isinstance(data, torch.Tensor):
        data = data.detach().cpu()
        return (data.float() if data.dtype == torch.bfloat16 else data).numpy()
    return np.asarray(data)


def _distinct(name: str, labels: NDArray[Any]) -> tuple[list[Any], NDArray[np.int64]]:
    try:
        values, inverse = np.unique(labels, return_inverse=True)
        if (values == values).all():
            return values.tolist(), inverse
    except TypeError:
        pass
    raise DimprobeError(
        f"Some {name} labels are missing (None or NaN), or of mixed types. Remove the unlabelled examples.",
        field=name,
    )
