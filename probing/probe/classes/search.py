"""Greedy selection of dimensions for a label of classes.

`Separation` ranks every candidate from the class moments. Where there are many examples, `Rescoring` then picks among
the best few by likelihood. Each step needs one row of XᵀX, which `Products` computes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import pairwise, product, zip_longest
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import ndtr

from probing.devices import chunks, in_threads
from probing.probe.classes.experts import Integers
from probing.probe.examples import Examples, joined
from probing.probe.folds import FOLDS, RARE, FoldedMatrix, capacity, fold_numbers
from probing.schema.probe_request import ProbeOptions
from probing.stats.intervals import Floats

Singles = NDArray[np.float32]

# Up to this width, it is cheaper to compute all of XᵀX once than its rows on demand.
_NARROW = 1024
_BLOCK_CELLS, _BLOCK_COLUMNS = 2**22, 2**13


class Products(Protocol):
    """Parts of XᵀX, by the fastest means for a narrow, wide, sparse or GPU matrix X."""

    def by_fold(self, columns: list[int]) -> Singles:
        """The rows of XᵀX for these columns, for each fold apart: (columns, folds + 1, width)."""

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
    """`(matrix @ right).T @ matrix`, in blocks of rows that stay in the CPU's cache."""

    def of(rows: slice) -> Singles:
        block = matrix[rows]
        return (block @ right).T @ block

    return reduce(
        np.add, in_threads(of, chunks(matrix.shape[0], matrix.size / matrix.shape[0], _BLOCK_CELLS))
    )


_LEAST_VARIANCE = 1e-4


@dataclass(frozen=True)
class ClassMoments:
    """Each value's count, means and variances, over the folds that one fit may see."""

    folds: list[int]
    seen: NDArray[np.bool_]  # (examples,)
    counts: Floats  # (values,)
    means: Floats  # (values, width)
    variances: Floats  # (values, width)

    @property
    def shares(self) -> Floats:
        return self.counts / self.counts.sum()

    def covariance_row(self, dimension: int, fold_products: NDArray[np.float32]) -> Floats:
        """One row of the pooled within-class covariance, from that dimension's `Products.by_fold`."""
        between = (self.means[:, dimension] * self.shares) @ self.means
        return fold_products[self.folds].sum(0) / self.counts.sum() - between


class ClassMatrix(FoldedMatrix):
    """The folded matrix with each class's moments. `device` is where PyTorch multiplies, or None for NumPy."""

    def __init__(self, parts: Sequence[Examples], values: int, device: str | None) -> None:
        labels = np.concatenate([part.labels for part in parts])
        examples = joined(parts, _sample(labels, capacity(parts[0])))
        # Sorted by fold and then by value, so that each such cell is a run of rows.
        cells = fold_numbers([examples], FOLDS) * values + examples.labels
        order = np.argsort(cells, kind="stable")
        super().__init__(parts, examples.take(order), cells[order] // values)
        self.counts = np.bincount(labels)
        # Each example's weight undoes the subsampling of its class.
        self.weights = (self.counts / np.bincount(self.labels))[self.labels]
        self._cells_per_row = examples.cells_per_row
        self.products = products_of(self.matrix, self.by_column, self.folds, device)
        self._measure(np.searchsorted(cells[order], np.arange((FOLDS + 1) * values + 1)), values)

    def _measure(self, starts: NDArray[np.int64], values: int) -> None:
        """Sum the columns and their squares for each fold and value, and estimate each column's kurtosis."""
        self._powers = np.zeros((2, FOLDS + 1, values, self.width), np.float32)

        def add_fold(fold: int) -> Floats:
            fourth_powers = np.zeros(self.width)
            for value in range(values):
                cell = self.matrix[starts[fold * values + value] : starts[fold * values + value + 1]]
                for chunk in chunks(cell.shape[0], self._cells_per_row):
                    block = cell[chunk]
                    squares = block * block
                    self._powers[0, fold, value] += block.sum(0)
                    self._powers[1, fold, value] += squares.sum(0)
                    fourth_powers += (squares * squares).sum(0)
            return fourth_powers

        total = len(self.labels)
        fourth = sum(in_threads(add_fold, range(FOLDS + 1))) / total
        mean, second = self._powers.sum((1, 2), np.float64) / total
        # The kurtosis is about the median, which `Squash` has moved to zero.
        self.kurtosis = (fourth / np.maximum(second**2, 1e-300)).clip(min=3)
        variance = np.maximum(second - mean**2, 0)
        self.varies = variance > 1e-6 * second
        added_share = _LEAST_VARIANCE + RARE * (self.kurtosis - 3) / total
        self.ridge = np.where(self.varies, variance, 1) * added_share

    def moments(self, without: int | None = None) -> ClassMoments:
        """The moments without one fold, or with None of all the examples."""
        seen = self.folds != without
        counts = np.bincount(self.labels[seen]).astype(np.float64)
        folds = [fold for fold in range(FOLDS + 1) if fold != without]
        means, squares = sum(self._powers[:, fold] for fold in folds) / counts[:, None]
        return ClassMoments(folds, seen, counts, means, np.maximum(squares - means**2, 0))

    def standardised(self) -> Any:
        """A copy of the matrix, with each column divided by its standard deviation."""
        mean, second = self._powers.sum((1, 2), np.float64) / len(self.labels)
        scales = np.sqrt(np.maximum(second - mean**2, 0) + self.ridge)
        scaled = self.matrix * (1 / scales).astype(np.float32)
        return scaled.tocsr() if self.is_sparse else scaled

    def covariance_times(self, directions: Floats, moments: ClassMoments) -> Floats:
        """Each row of `directions` times the within-class covariance of all the examples."""
        between = (directions @ moments.means.T * moments.shares) @ moments.means
        return (
            self.products.times(np.ascontiguousarray(directions.T, np.float32)) / len(self.labels) - between
        )


def _sample(labels: NDArray[np.int64], room: int) -> NDArray[np.int64]:
    """The indices of about `room` examples. Only the commonest values are subsampled."""
    counts = np.bincount(labels)
    ascending = np.sort(counts)
    most = ((room - ascending.cumsum() + ascending) // np.arange(len(counts), 0, -1)).max()
    own = np.split(np.argsort(labels, kind="stable"), counts.cumsum()[:-1])
    kept = [
        rows[np.linspace(0, len(rows) - 1, min(len(rows), max(most, 4 * FOLDS))).astype(int)] for rows in own
    ]
    return np.sort(np.concatenate(kept))


# With n examples, correlations are multiplied by n / (n + _UNCORRELATED).
_UNCORRELATED = 500
# Each value's variances are shrunk towards the pooled ones, which count as this many examples.
_SHARED_VARIANCE = 100
# A temperature on the distances between values. Below 1, it favours the pairs that are still confused.
_SOFTNESS = 0.5
# A difference in variance between values counts only beyond this many standard errors, and with this weight.
_SPREAD_ERRORS, _SPREAD_WEIGHT = 3.0, 0.5
_SHORTLIST, _ROWS_AT_ONCE = 48, 16
# On fewer dimensions a step is mostly Python code, which threads would only slow.
_WORTH_THREADS = 2**13
# A dimension is a copy of another if that explains all but this share of its variance.
_COPY = 1e-4

# Rescoring needs this many examples, in all and for each value, or it overfits. It is applied to the first steps
# only, and to the best few candidates of each.
_RESCORING_EXAMPLES, _RESCORING_PER_VALUE, _RESCORING_STEPS, _FINALISTS = 3000, 500, 12, 8
_RESCORING_STRENGTH, _RESCORING_SOFTNESS = 200, 1.4


def search(
    data: ClassMatrix, fits: Sequence[tuple[ClassMoments, NDArray[np.bool_]]], options: ProbeOptions
) -> list[list[int]]:
    """For each fit's moments and candidate mask, select up to `k` columns, best first and none a copy of another.

    The fits differ by one fold and choose much the same columns, so they run side by side and share the rows of XᵀX.
    """
    products: dict[int, NDArray[np.float32]] = {}
    selections: list[list[int]] = [[] for _ in fits]
    searches = [
        _steps(data, *fit, options, products, chosen) for fit, chosen in zip(fits, selections, strict=True)
    ]
    apply = in_threads if data.width >= _WORTH_THREADS else map
    while wishes := list(filter(None, apply(lambda steps: next(steps, None), searches))):
        in_turns = dict.fromkeys(j for rank in zip_longest(*wishes) for j in rank if j is not None)
        wanted = list(in_turns)[:_ROWS_AT_ONCE]
        products.update(zip(wanted, data.products.by_fold(wanted), strict=True))
    return selections


def _steps(
    data: ClassMatrix,
    moments: ClassMoments,
    candidates: NDArray[np.bool_],
    options: ProbeOptions,
    products: Mapping[int, NDArray[np.float32]],
    chosen: list[int],
) -> Iterator[list[int]]:
    """A coroutine that appends to `chosen`. When it needs rows of XᵀX, it yields their columns, most urgent first."""
    kept = 0 if options.diagonal else moments.counts.sum() / (moments.counts.sum() + _UNCORRELATED)
    by_accuracy, remaining = options.criterion == "accuracy", candidates.copy()
    separation = Separation(data, moments, kept, min(options.k, remaining.sum()))
    plenty = len(data.labels) >= max(_RESCORING_EXAMPLES, _RESCORING_PER_VALUE * len(moments.counts))
    rescoring = Rescoring(data, moments, kept) if plenty and not by_accuracy else None
    while len(chosen) < options.k and remaining.any():
        ranked = separation.leaders(remaining, by_accuracy)
        dimension = (
            rescoring.choose(ranked[:_FINALISTS])
            if rescoring and len(chosen) < _RESCORING_STEPS
            else ranked[0]
        )
        if dimension not in products:
            # One pass over a dense matrix gives many rows as cheaply as one, so the runners-up are asked for too.
            rivals = [] if data.is_sparse else [rival for rival in ranked if rival not in products]
            yield [dimension, *rivals]
        row = moments.covariance_row(dimension, products[dimension])
        remaining &= ~separation.copies(dimension, row)
        remaining[dimension] = False
        separation.add(dimension, row, len(chosen))
        chosen.append(dimension)


class Separation:
    """Scores candidates by the Bhattacharyya bound on the Bayes error.

    Under a shared covariance, two values at Mahalanobis distance d overlap by about exp(−d² / 8). The best dimension
    to add leaves the least overlap, summed over the pairs of values. Adding it is one step of a pivoted Cholesky
    factorisation, which reads one row of the covariance.
    """

    def __init__(self, data: ClassMatrix, moments: ClassMoments, kept: float, steps: int) -> None:
        counts, shares = moments.counts[:, None], moments.shares
        within = shares @ moments.variances
        self._shares, self._kept = shares, kept
        self._centred = (moments.means - shares @ moments.means).astype(np.float32)
        self._total, self._scale = within + shares @ self._centred**2, np.sqrt(within + data.ridge)
        self._pairs = np.triu_indices(len(shares), 1)
        self._distances = np.zeros(len(self._pairs[0]))  # d² / 8
        # From here on each dimension is in units of its spread within values.
        # The class means, after regressing out the chosen dimensions.
        self._gaps = (self._centred / self._scale).astype(np.float32)
        self._unexplained = np.ones(len(within), np.float32)
        self._loadings = np.zeros((steps, len(within)), np.float32)
        relative = (moments.variances + data.ridge) / self._scale**2
        shrunk = (counts * relative + _SHARED_VARIANCE) / (counts + _SHARED_VARIANCE)
        self._variances = shrunk.astype(np.float32)
        logs, noise = np.log(self._variances), _SPREAD_ERRORS * np.sqrt((data.kurtosis - 1) / counts)
        spreads = (logs - logs.clip(-noise, noise)).astype(np.float32)
        self._spreads, self._uneven = spreads, np.flatnonzero(spreads.any(0))

    def leaders(self, remaining: NDArray[np.bool_], by_accuracy: bool) -> list[int]:
        """The best few of the remaining columns, best first. Ties go to the lowest index."""
        first, second = (self._shares[side] for side in self._pairs)
        overlaps = np.sqrt(first * second) * np.exp((self._distances.min() - self._distances) / _SOFTNESS)
        promise = np.where(remaining, self._promise(overlaps), -np.inf)
        count = min(_SHORTLIST, remaining.sum())
        short = np.flatnonzero(promise >= np.partition(promise, -count)[-count])
        short = short[np.argsort(-promise[short], kind="stable")[:count]]
        gains = self._gains(short)
        if by_accuracy:
            d = np.sqrt(8 * (self._distances[:, None] + gains)) + 1e-12
            tilt = np.log(first / second)[:, None] / d
            losses = first @ ndtr(-d / 2 - tilt) + second @ ndtr(-d / 2 + tilt)
        else:
            losses = overlaps @ np.exp(-gains / _SOFTNESS)
        return short[np.lexsort((short, -gains.sum(0), losses))].tolist()

    def _promise(self, overlaps: Floats) -> Floats:
        """Every column's gain to first order. As a quadratic form in the class means, it needs no loop over pairs."""
        form = np.zeros((len(self._shares),) * 2, np.float32)
        form[self._pairs] = form.T[self._pairs] = -np.maximum(overlaps, 1e-12)
        np.fill_diagonal(form, -form.sum(1))
        promise = np.einsum("vj,vj->j", form @ self._gaps, self._gaps) / self._unexplained
        spreads, rates = self._spreads[:, self._uneven], _SPREAD_WEIGHT / 2 * self._unexplained[self._uneven]
        promise[self._uneven] += rates * np.einsum("vj,vj->j", form @ spreads, spreads)
        return promise

    def _gains(self, dimensions: Integers) -> Floats:
        """How much each column would add to each pair's distance, by means and by variances: (pairs, columns)."""
        (a, b), unexplained = self._pairs, self._unexplained[dimensions]
        gaps, spreads, variances = (
            array[:, dimensions].astype(np.float64) for array in (self._gaps, self._spreads, self._variances)
        )
        by_means = (gaps[a] - gaps[b]) ** 2 / (4 * unexplained * (variances[a] + variances[b]))
        return by_means + _SPREAD_WEIGHT / 2 * unexplained * np.log(np.cosh((spreads[a] - spreads[b]) / 2))

    def copies(self, dimension: int, row: Floats) -> NDArray[np.bool_]:
        """A mask of the columns that are almost perfectly correlated with this one, whose covariance `row` is given."""
        overall = row + (self._shares * self._centred[:, dimension]).astype(np.float32) @ self._centred
        rounding = 1e-8 * (self._scale[dimension] * self._scale) ** 2
        return overall**2 > (1 - _COPY) * self._total[dimension] * self._total + rounding

    def add(self, dimension: int, row: Floats, step: int) -> None:
        self._distances += self._gains(np.array([dimension]))[:, 0]
        earlier, pivot = self._loadings[:step], np.sqrt(self._unexplained[dimension])
        correlations = self._kept * row / (self._scale[dimension] * self._scale)
        self._loadings[step] = (correlations - earlier[:, dimension] @ earlier) / pivot
        self._gaps -= (self._gaps[:, dimension, None] / pivot) * self._loadings[step]
        self._unexplained = np.maximum(self._unexplained - self._loadings[step] ** 2, 1e-3)


class Rescoring:
    """Picks among a few finalists by the training likelihood of one Gaussian per value.

    Unlike the moments, the likelihood sees which examples are still misclassified.
    """

    def __init__(self, data: ClassMatrix, moments: ClassMoments, kept: float) -> None:
        seen = np.flatnonzero(moments.seen)
        self._order = seen[np.argsort(data.labels[seen], kind="stable")]
        ends = moments.counts.cumsum().astype(int)
        self._runs = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        self._data, self._counts, self._kept = data, moments.counts[:, None, None], kept
        self._logits = np.log(moments.shares).astype(np.float32)[:, None].repeat(len(seen), 1)
        self._chosen: list[int] = []
        self._read: dict[int, NDArray[np.float32]] = {}

    def choose(self, finalists: list[int]) -> int:
        step, values = len(self._chosen), len(self._runs)
        # Reading a column is slow, and most finalists were finalists at the last step too.
        new = [each for each in finalists if each not in self._read]
        self._read.update(zip(new, self._data.points(new).T.take(self._order, axis=1), strict=True))
        columns = np.stack([self._read[each] for each in self._chosen + finalists])
        means, covariances = self._moments(columns, self._data.ridge[self._chosen + finalists])
        cross = covariances[:, :step, step:]
        slopes = np.linalg.solve(covariances[:, :step, :step], cross)
        variances = covariances.diagonal(axis1=1, axis2=2)[:, step:] - (slopes * cross).sum(1)
        # One product gives each value's residual in each finalist, after regression on the chosen.
        identity = np.broadcast_to(np.eye(len(finalists)), (values, len(finalists), len(finalists)))
        maps = (
            np.concatenate([-slopes.mT, identity], 2)
            / np.sqrt(2 * _RESCORING_SOFTNESS * variances)[..., None]
        )
        offsets = (maps @ means[..., None]).astype(np.float32)
        constants = (np.log(variances)[..., None] / (2 * _RESCORING_SOFTNESS)).astype(np.float32)
        maps = maps.astype(np.float32)

        def logits(which: slice, examples: slice) -> NDArray[np.float32]:
            """(values, finalists, examples)"""
            cells = maps[:, which] @ columns[:, examples] - offsets[:, which]
            cells *= cells
            cells += constants[:, which]
            return np.subtract(self._logits[:, None, examples], cells, out=cells)

        losses, length = np.zeros(len(finalists)), max(256, 2**13 // values)
        for value, run in enumerate(self._runs):
            for start in range(run.start, run.stop, length):
                odds = logits(slice(None), slice(start, min(start + length, run.stop)))
                odds -= odds[value].copy()
                losses += np.log(np.exp(odds.clip(-30, 30, out=odds), out=odds).sum(0)).sum(1)
        best = int(losses.argmin())
        self._logits = logits(slice(best, best + 1), slice(None))[:, 0]
        self._chosen.append(finalists[best])
        return finalists[best]

    def _moments(self, columns: NDArray[np.float32], ridge: Floats) -> tuple[Floats, Floats]:
        means = np.stack([columns[:, run].mean(1) for run in self._runs])
        centred = (columns[:, run] - mean[:, None] for run, mean in zip(self._runs, means, strict=True))
        scatters = np.stack([own @ own.T for own in centred], dtype=np.float64)
        prior = _RESCORING_STRENGTH * scatters.sum(0) / self._counts.sum()
        covariances = (scatters + prior) / (self._counts + _RESCORING_STRENGTH)
        return means, covariances * np.where(np.eye(len(ridge)), 1, self._kept) + np.diag(ridge)
