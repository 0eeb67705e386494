"""The products of a matrix's columns with each other, each way of storing it at its own best pace."""

from functools import cached_property, reduce
from itertools import pairwise, product
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from probing.probe.folds import FOLDS
from probing.probe.threads import chunks, in_threads

Singles = NDArray[np.float32]

# Up to this width, all the products cost less than the passes that would read some of them.
_NARROW = 1024
_BLOCK_CELLS, _BLOCK_COLUMNS = 2**22, 2**13


class Products(Protocol):
    def by_fold(self, columns: list[int]) -> Singles:
        """Each of these times every column, summed over each fold's rows: (columns, folds + 1, width)."""

    def times(self, right: Singles) -> Singles:
        """`(matrix @ right).T @ matrix`"""


def products_of(matrix: Any, by_column: Any, folds: NDArray[np.int64], device: str | None) -> Products:
    """The rows are in the order of their `folds`. `device` is where PyTorch multiplies, or None for NumPy."""
    if sparse.issparse(matrix):
        return _Sparse(matrix, by_column, folds)
    runs = [slice(start, end) for start, end in pairwise(np.searchsorted(folds, np.arange(FOLDS + 2)))]
    if device:
        return _OnDevice(matrix, runs, device)
    return (_Narrow if matrix.shape[1] <= _NARROW else _Wide)(matrix, runs)


class _Narrow:
    def __init__(self, matrix: Singles, runs: list[slice]) -> None:
        self._matrix, self._runs = matrix, runs

    def by_fold(self, columns: list[int]) -> Singles:
        return self._scatters[:, columns].swapaxes(0, 1)

    def times(self, right: Singles) -> Singles:
        return right.T @ self._total

    @cached_property
    def _scatters(self) -> Singles:
        width = self._matrix.shape[1]
        scatters = np.empty((len(self._runs), width, width), np.float32)

        def fill(fold: int) -> None:
            own = self._matrix[self._runs[fold]]
            np.matmul(own.T, own, out=scatters[fold])  # NumPy sees the symmetry, and does half the work.

        list(in_threads(fill, range(len(scatters))))
        return scatters

    @cached_property
    def _total(self) -> Singles:
        return self._scatters.sum(0)


class _Wide:
    def __init__(self, matrix: Singles, runs: list[slice]) -> None:
        self._matrix, self._runs = matrix, runs

    def by_fold(self, columns: list[int]) -> Singles:
        width, own = self._matrix.shape[1], self._matrix.take(columns, axis=1).T
        products = np.empty((len(columns), len(self._runs), width), np.float32)

        def fill(block: tuple[int, slice]) -> None:
            fold, others = block
            rows = self._runs[fold]
            np.matmul(own[:, rows], self._matrix[rows, others], out=products[:, fold, others])

        list(in_threads(fill, list(product(range(len(self._runs)), chunks(width, 1, _BLOCK_COLUMNS)))))
        return products

    def times(self, right: Singles) -> Singles:
        return _times_in_blocks(self._matrix, right)


class _Sparse:
    def __init__(self, matrix: Any, by_column: Any, folds: NDArray[np.int64]) -> None:
        self._matrix, self._by_column, self._folds = matrix, by_column, folds

    def by_fold(self, columns: list[int]) -> Singles:
        def of(column: int) -> Singles:
            own = self._by_column[:, [column]].tocoo()
            spread = sparse.csr_array((own.data, (self._folds[own.row], own.row)), (FOLDS + 1, own.shape[0]))
            return (spread @ self._matrix).toarray()

        return np.stack(list(in_threads(of, columns)))

    def times(self, right: Singles) -> Singles:
        return _times_in_blocks(self._matrix, right)


class _OnDevice:
    def __init__(self, matrix: Singles, runs: list[slice], device: str) -> None:
        import torch  # noqa: PLC0415 (takes longer than a small selection)

        self._tensor, self._runs = torch.from_numpy(matrix).to(device), runs

    def by_fold(self, columns: list[int]) -> Singles:
        own = self._tensor[:, columns].T
        products = own.new_empty(len(columns), len(self._runs), self._tensor.shape[1])
        for fold, rows in enumerate(self._runs):
            products[:, fold] = own[:, rows] @ self._tensor[rows]
        return products.cpu().numpy()

    def times(self, right: Singles) -> Singles:
        return ((self._tensor @ self._tensor.new_tensor(right)).T @ self._tensor).cpu().numpy()


def _times_in_blocks(matrix: Any, right: Singles) -> Singles:
    """A sparse matrix's `size` counts the cells that it stores."""

    def of(rows: slice) -> Singles:
        block = matrix[rows]
        return (block @ right).T @ block

    return reduce(
        np.add, in_threads(of, chunks(matrix.shape[0], matrix.size / matrix.shape[0], _BLOCK_CELLS))
    )
