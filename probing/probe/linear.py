"""Regularised linear probes on every column of the examples, for any kind of label.

scikit-learn's solvers either factorise the matrix or start again for each penalty, fold and output, which takes
seconds. Here one pass over the matrix extends a Krylov space for every fold and output, and all penalties share it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
from scipy import sparse

from probing.devices import blas, chunks, in_threads
from probing.errors import DimprobeError
from probing.probe.examples import Examples, Splits, joined, outlier_size
from probing.probe.folds import FOLDS, capacity, fold_numbers, held_out_folds
from probing.stats.intervals import Floats
from probing.stats.scores import Scores

PENALTIES = 2.0 ** np.arange(-10, 8)
"""The ridge penalties that are tried, as multiples of an example's mean squared norm."""
# The Krylov space gets as many passes as read this many cells in all, within these limits.
_CELLS_IN_ALL_PASSES, _PASSES = 2e8, (16, 48)
# The Krylov bases of all the problems hold at most the first of these, and are computed the second at a time.
_MOST_BASIS_CELLS, _CELLS_AT_ONCE = 2**26, 2**23


@dataclass(frozen=True)
class Ridge:
    weights: Floats  # (width, outputs)
    intercepts: Floats  # (outputs,)
    penalty: float
    held_out: NDArray[np.int64]
    """The indices of the examples in the inner folds."""
    held_out_outputs: Floats  # (held out, outputs)
    """Each one's output from the fit that did not see it.

    All share one intercept, since a fold's own would be biased.
    """
    outputs: dict[int, Floats]  # (examples, outputs), centred
    """The outputs of the fit without each inner fold and, under the key `FOLDS`, of the fit to all."""

    def __call__(self, matrix: Any) -> Floats:
        return matrix @ self.weights.astype(matrix.dtype) + self.intercepts


def fit_ridge(
    matrix: Any,
    responses: Floats,
    folds: NDArray[np.int64],
    usable: NDArray[np.bool_] | None,
    inner: list[int],
) -> Ridge:
    """Fit on every example, and again without each of the `inner` folds, which choose the penalty.

    `matrix` is float32, dense or CSR. `usable` has a mask of columns for the fit without each fold, and last one for
    the fit to all.
    """
    outputs = responses.shape[1]
    # All the outputs of all the fits are solved as one batch of problems. The last fit sees every example.
    seen = np.repeat(folds != np.append(inner, -1)[:, None], outputs, axis=0)
    fit_of = np.repeat([*inner, FOLDS], outputs)
    targets = np.tile(responses.T, (len(inner) + 1, 1))
    means = targets.mean(1, where=seen, keepdims=True)
    cells = matrix.data if sparse.issparse(matrix) else matrix.ravel()
    passes = int(
        np.clip(min(_CELLS_IN_ALL_PASSES / max(len(cells), 1), _MOST_BASIS_CELLS / targets.size), *_PASSES)
    )
    penalties = PENALTIES * max(float(cells @ cells) / len(folds), 1e-12)
    duals, features = np.empty((2, len(targets), passes, len(folds)), np.float32)
    slopes = np.empty((len(targets), passes, len(penalties)))
    with blas().limit(limits=1):
        # With hundreds of classes, the work on all the problems at once would take gigabytes.
        for block in chunks(len(targets), passes * len(folds), _CELLS_AT_ONCE):
            columns = True if usable is None else usable[fit_of[block]]
            centred = (targets[block] - means[block]) * seen[block]
            duals[block], own = _krylov_features(matrix, centred, seen[block], columns, passes)
            features[block] = own
            own *= seen[block, None]
            spectrum, turns = np.linalg.eigh(own @ own.mT)
            loadings = turns.mT @ (own @ targets[block, :, None])
            slopes[block] = turns @ (loadings / (spectrum.clip(min=0)[..., None] + penalties))
        held_out = np.flatnonzero(np.isin(folds, inner))
        unseen = np.empty((len(held_out), outputs, len(penalties)))
        for number, fold in enumerate(inner):
            fit = slice(number * outputs, (number + 1) * outputs)
            unseen[folds[held_out] == fold] = (features[fit][..., folds == fold].mT @ slopes[fit]).swapaxes(
                0, 1
            )
        best = _most_correlated(unseen, responses[held_out])
        fitted = np.einsum("qpn,qp->qn", features, slopes[..., best]).reshape(-1, outputs, len(folds))
        dual = np.einsum("opn,op->on", duals[-outputs:], slopes[-outputs:, :, best])
        weights = (_times(dual, matrix) * (True if usable is None else usable[FOLDS])).T.astype(np.float64)
    centre = means[-outputs:, 0]
    intercepts = centre - (matrix @ weights.astype(np.float32)).mean(0)
    by_fold = dict(zip([*inner, FOLDS], fitted.mT, strict=True))
    return Ridge(weights, intercepts, float(penalties[best]), held_out, unseen[..., best] + centre, by_fold)


def _krylov_features(
    matrix: Any, targets: Floats, seen: NDArray[np.bool_], columns: NDArray[np.bool_] | bool, passes: int
) -> tuple[Floats, Floats]:
    """An orthonormal basis of each problem's Krylov space of weights, by the Lanczos method.

    Returns each basis vector as a combination of the examples, and every example's projection on it. Both are
    (problems, passes, examples).
    """
    basis, images = np.zeros((2, len(targets), passes, targets.shape[1]))
    vectors = targets
    for step in range(passes):
        before = np.linalg.norm(vectors, axis=1, keepdims=True)
        for _ in range(2):  # Orthogonalising once leaves rounding errors that grow.
            vectors = vectors - ((basis[:, :step] @ vectors[..., None]).mT @ basis[:, :step])[:, 0]
        length = np.linalg.norm(vectors, axis=1, keepdims=True)
        np.divide(vectors, length, out=basis[:, step], where=length > 1e-5 * before)
        image = _times_transposed(_times(basis[:, step], matrix) * columns, matrix).astype(np.float64)
        images[:, step] = image - image.mean(1, where=seen, keepdims=True)
        vectors = images[:, step] * seen
    spectrum, turns = np.linalg.eigh(basis @ images.mT)
    scales = np.where(spectrum > 1e-6 * spectrum[:, -1:].clip(min=1e-30), spectrum, np.inf) ** -0.5
    whitener = scales[..., None] * turns.mT
    return whitener @ basis, whitener @ images


def _most_correlated(outputs: Floats, responses: Floats) -> int:
    """The penalty whose held-out outputs, (examples, outputs, penalties), fit best once calibration rescales them."""
    outputs = outputs - outputs.mean(0)
    lengths = np.sqrt((outputs**2).sum((0, 1))).clip(min=1e-300)
    return int((np.tensordot(responses, outputs, 2) / lengths).argmax())


def _blocks(matrix: Any) -> list[slice]:
    return chunks(len(matrix), matrix.shape[1], 2**20)


def _times(rows: Floats, matrix: Any) -> Any:
    left = rows.astype(np.float32)
    if sparse.issparse(matrix):
        return left @ matrix
    return sum(in_threads(lambda block: left[:, block] @ matrix[block], _blocks(matrix)))


def _times_transposed(rows: Any, matrix: Any) -> Any:
    right = np.ascontiguousarray(rows.T)
    if sparse.issparse(matrix):
        return (matrix @ right).T
    return np.concatenate(list(in_threads(lambda block: matrix[block] @ right, _blocks(matrix)))).T


DIRECTION_FILE = "dense.safetensors"
# Folds are held out until they hold this many examples.
_HELD_OUT = 1000

# A stratum keeps this many examples, however the others are thinned.
_PER_STRATUM = 100
# This share of the median variance is added to each column's, so that standardising does not inflate a flat one.
_ADDED_VARIANCE = 0.1
_USUAL_SHARE = 0.98


@dataclass(frozen=True)
class Direction:
    """`vector[dimensions] @ weights + intercepts` has an output for each value, or one for a number."""

    dimensions: NDArray[np.int64]
    weights: Floats  # (dimensions, outputs) in the model's own units
    intercepts: Floats  # (outputs,)

    def save(self, path: Path) -> None:
        arrays = {name: np.ascontiguousarray(each) for name, each in vars(self).items()}
        path.write_bytes(save(arrays, {"format_version": "1"}))

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """None where there is no such file."""
        try:
            return cls(**load_file(path)) if path.exists() else None
        except (SafetensorError, TypeError):
            raise DimprobeError(f"{path} is damaged. Fetch it again.") from None


@dataclass(frozen=True)
class LinearProbe:
    """A calibrated ridge regression on all the columns. It is the dense baseline and the text baseline."""

    direction: Direction
    examples: int
    """How many it learnt from."""
    _scorer: Callable[[Floats, Examples], Scores]

    @classmethod
    def fit(cls, splits: Splits, *, standardise: bool = True) -> Self:
        """Fit on train and dev. Inner cross-validation chooses the penalty and the calibration."""
        target, parts = splits.target, [splits.train, splits.dev]
        room = capacity(splits.train)
        examples = joined(parts, even_sample(np.concatenate([part.labels for part in parts]), room))
        if standardise:
            examples = _without_outliers(examples)
        matrix, centres, scales = _standardised(examples) if standardise else (examples.matrix(), 0.0, 1.0)
        usable = examples.shortlist.passed if examples.shortlist else None
        folds = fold_numbers([examples], FOLDS)
        ridge = fit_ridge(matrix, target.responses(examples), folds, usable, held_out_folds(folds, _HELD_OUT))
        weights = (ridge.weights.T / scales).T
        used = np.flatnonzero(weights.any(1))
        intercepts = ridge.intercepts - (centres * weights.T).sum(1)
        return cls(
            Direction(examples.dimensions[used], weights[used], intercepts),
            len(examples),
            target.calibrated(ridge.held_out_outputs, examples.take(ridge.held_out)),
        )

    def score(self, examples: Examples) -> Scores:
        """The scores, with a single step."""
        weights = np.zeros((examples.width, len(self.direction.intercepts)))
        weights[examples.places(self.direction.dimensions.tolist())] = self.direction.weights
        blocks = chunks(len(examples), examples.cells_per_row, 2**22)
        outputs = np.concatenate([examples.take(block).matrix() @ weights for block in blocks])
        return self._scorer(outputs + self.direction.intercepts, examples)


def even_sample(strata: NDArray[np.int64], room: int) -> NDArray[np.int64]:
    """The ascending indices of a stratified sample of about `room` examples."""
    kept = [np.zeros(0, np.int64)]
    for stratum in np.unique(strata):
        own = np.flatnonzero(strata == stratum)
        count = min(len(own), max(len(own) * room // len(strata), _PER_STRATUM))
        kept.append(own[np.arange(count) * len(own) // count])
    return np.sort(np.concatenate(kept))


def _without_outliers(examples: Examples) -> Examples:
    """Drop outliers, since one huge vector would set every column's scale. If there are many, they are kept."""
    usual = examples.extent.sizes <= outlier_size(examples)
    return examples.take(usual) if usual.mean() >= _USUAL_SHARE else examples


def _standardised(examples: Examples) -> tuple[Any, Floats | float, Floats]:
    """The matrix in float32, with the centres and the scales that made it. A sparse one is not centred."""
    matrix, centres = examples.matrix(), 0.0
    matrix = matrix.astype(np.result_type(matrix.dtype, np.float32), copy=False)
    if examples.is_sparse:
        variances = ((matrix * matrix).mean(0) - matrix.mean(0) ** 2).clip(min=0)
    else:
        centres = matrix.mean(0, np.float64).astype(matrix.dtype)
        matrix -= centres
        variances = np.einsum("ij,ij->j", matrix, matrix) / len(matrix)
    # The median is not swayed by a few huge dimensions.
    scales = np.sqrt(variances + _ADDED_VARIANCE * np.median(variances[variances > 0]))
    if examples.is_sparse:
        matrix = sparse.csr_array(matrix / scales)
    else:
        matrix /= scales
    return matrix.astype(np.float32, copy=False), centres, scales
