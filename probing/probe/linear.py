"""A regularised linear probe on every column of the examples, for any kind of label."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
from scipy import sparse

from probing.errors import DimprobeError
from probing.probe.examples import Examples, joined, outlier_size
from probing.probe.folds import FOLDS, capacity, fold_numbers, held_out_folds
from probing.probe.ridge import fit_ridge
from probing.probe.target import Splits
from probing.probe.threads import chunks
from probing.stats.bootstrap import Floats
from probing.stats.scores import Scores

DIRECTION_FILE = "dense.safetensors"
# Folds are held out until they hold this many examples.
_HELD_OUT = 1000

# A stratum keeps this many examples, however the others are thinned.
_PER_STRATUM = 100
# This share of the median variance is added to each column's, so that one which seldom moves is not blown up.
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
    direction: Direction
    examples: int
    """How many it learnt from."""
    _scorer: Callable[[Floats, Examples], Scores]

    @classmethod
    def fit(cls, splits: Splits, *, standardise: bool = True) -> Self:
        """On train and dev. The penalty and the calibration come from folds of those, which no shortlist has seen."""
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
        """Of one step."""
        weights = np.zeros((examples.width, len(self.direction.intercepts)))
        weights[examples.places(self.direction.dimensions.tolist())] = self.direction.weights
        blocks = chunks(len(examples), examples.cells_per_row, 2**22)
        outputs = np.concatenate([examples.take(block).matrix() @ weights for block in blocks])
        return self._scorer(outputs + self.direction.intercepts, examples)


def even_sample(strata: NDArray[np.int64], room: int) -> NDArray[np.int64]:
    """About that many places, in ascending order and in proportion to the strata."""
    kept = [np.zeros(0, np.int64)]
    for stratum in np.unique(strata):
        own = np.flatnonzero(strata == stratum)
        count = min(len(own), max(len(own) * room // len(strata), _PER_STRATUM))
        kept.append(own[np.arange(count) * len(own) // count])
    return np.sort(np.concatenate(kept))


def _without_outliers(examples: Examples) -> Examples:
    """One huge vector would set every column's scale. Many are no accident, and stay."""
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
    # The median, which a few huge dimensions leave alone.
    scales = np.sqrt(variances + _ADDED_VARIANCE * np.median(variances[variances > 0]))
    if examples.is_sparse:
        matrix = sparse.csr_array(matrix / scales)
    else:
        matrix /= scales
    return matrix.astype(np.float32, copy=False), centres, scales
