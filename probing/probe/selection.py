"""Fit, select and score: the probe from end to end."""

import warnings
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from probing.errors import DimprobeError
from probing.probe.classes.target import Classes, ClassScores
from probing.probe.examples import Examples, Fitted, Splits
from probing.progress import Progress, no_progress
from probing.schema.curves import Curves
from probing.schema.probe_request import (
    DEFAULT_ESTIMATOR,
    DEFAULT_K,
    Criterion,
    Engine,
    Estimator,
    ProbeOptions,
)
from probing.schema.results import ValueScores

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
    return Splits(Classes(values), **parts)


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
    if hasattr(data, "detach"):  # A tensor. NumPy lacks its bfloat16.
        data = data.detach().cpu()
        return (data.float() if str(data.dtype) == "torch.bfloat16" else data).numpy()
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


@dataclass(frozen=True)
class Selection:
    """The selected dimensions, and how well they tell the values apart on the test split."""

    values: list[Any]
    dimensions: list[int]
    """In the order selected, counted from 0."""
    curves: Curves = field(repr=False)
    entropy: float
    """Of the test labels, in bits."""
    majority_accuracy: float
    full_accuracy: float | None
    """On all dimensions. None where the estimator is singular there."""
    per_value: dict[Any, ValueScores] = field(repr=False)
    confusion: list[list[int]] = field(repr=False)
    """Test examples by true value (rows) and predicted value (columns)."""
    constant_dimensions: int
    warnings: list[str]
    test_log_probabilities: NDArray[np.float64] = field(repr=False)  # (steps, examples) of the true value
    test_predictions: NDArray[np.int64] = field(repr=False)  # (steps, examples) indices into values


def select_dimensions(
    train: LabelledArray,
    dev: LabelledArray,
    test: LabelledArray,
    *,
    k: int = DEFAULT_K,
    estimator: Estimator = DEFAULT_ESTIMATOR,
    diagonal: bool = False,
    prior_strength: float | None = None,
    prior_dof: float | None = None,
    criterion: Criterion = "likelihood",
    engine: Engine = "auto",
    device: str = "auto",
) -> Selection:
    """Greedily select the `k` dimensions that best predict the labels.

    Bad input raises `DimprobeError`.

    Args:
        train: A pair `(X, y)`: vectors of shape (examples, dimensions), which may be memory-mapped, and their labels.
        dev: The same, for the examples on which dimensions are chosen.
        test: The same, for those on which the curves are measured.
        k: How many dimensions to select.
        estimator: "blend", or the paper's Gaussian probe with "map" or "mle" estimates.
        diagonal: Give the Gaussians no covariance between dimensions.
        prior_strength: For "blend", the weight in examples of the covariance that the values share.
        prior_dof: For "map", the prior's degrees of freedom. Default: the width plus 2.
        criterion: What a Gaussian probe's selection maximises on the dev split.
        engine: Which kernel scores a Gaussian probe's candidates.
        device: "cpu", "cuda", or "auto" for a GPU where there is one.
    """
    options = ProbeOptions(k, estimator, diagonal, prior_strength, prior_dof, criterion, engine, device)
    selection = selection_of(select(splits_from_arrays(train, dev, test), options), options)
    for message in selection.warnings:
        warnings.warn(message, stacklevel=2)
    return selection


def selection_of(fitted: Fitted, options: ProbeOptions) -> Selection:
    target, scores = fitted.splits.target, cast(ClassScores, fitted.scores)
    return Selection(
        values=target.values,
        dimensions=fitted.dimensions,
        curves=fitted.curves,
        constant_dimensions=fitted.splits.train.constant_dimensions,
        warnings=target.cautions(fitted, options),
        test_log_probabilities=scores.log_probabilities,
        test_predictions=scores.predictions,
        **{name: each for name, each in target.details(fitted).items() if name != "is_distorted"},
    )


def select(splits: Splits, options: ProbeOptions, progress: Progress = no_progress) -> Fitted:
    target = splits.target
    target.check_test(splits.test)
    if not len(splits.dev):
        raise DimprobeError("There are no dev examples.")
    _ = splits.test.extent  # Bad test vectors are refused before the work, not after it.
    model, probe = target.learn(splits.train, splits.dev, options, progress)
    scores = target.score(probe, splits.test)
    return Fitted(splits, model, probe, scores, scores.curves())
