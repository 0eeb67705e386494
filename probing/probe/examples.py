"""Labelled vectors, by reference, so that a memory-mapped data set is never copied whole."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from probing.errors import DimprobeError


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

    def columns(self, dimensions: list[int]) -> NDArray[np.float64]:
        """The examples on these dimensions only: (examples, dimensions)."""
        if sparse.issparse(self.vectors):
            return self.vectors[:, dimensions][self.rows].toarray().astype(np.float64)
        return self.vectors[self.rows[:, None], dimensions].astype(np.float64)

    def block(self, examples: NDArray[np.int64] | slice) -> NDArray[np.floating]:
        """A dense copy of these examples' vectors."""
        block = self.vectors[self.rows[examples]]
        return block.toarray() if sparse.issparse(block) else block

    def take(self, chosen: NDArray[np.int64] | NDArray[np.bool_] | slice) -> "Examples":
        groups = None if self.groups is None else self.groups[chosen]
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen], groups=groups)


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
        present, inverse = _distinct(name, labels)
        if unseen := [value for value in present if value not in values]:
            raise DimprobeError(
                f"The {name} labels hold {unseen[:10]}, which train lacks: it has {values[:50]}. "
                "Remove those examples, or add some to train.",
                field=name,
            )
        codes = np.array([values.index(value) for value in present])[inverse]
        parts[name] = Examples(vectors, np.arange(len(vectors)), codes, name)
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
    if vectors.ndim != 2 or not vectors.size or labels.shape != vectors.shape[:1]:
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


def _as_array(data: Any) -> NDArray[Any]:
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
