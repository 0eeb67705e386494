"""Fit, select and score: the probe from end to end."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from probing.devices import resolve_device
from probing.errors import DimprobeError
from probing.probe import greedy
from probing.probe.blend.blended import Blend
from probing.probe.blend.fitting import BlendModel
from probing.probe.classifier import Probe
from probing.probe.crossfit import cross_fit
from probing.probe.examples import OUTLIER, Examples, LabelledArray, Splits, outlier_size, splits_from_arrays
from probing.probe.gaussians import (
    DEFAULT_PRIOR_STRENGTH,
    Gaussians,
    maximum_likelihood,
    pooled,
    posterior_mode,
)
from probing.probe.model import Fold, Model
from probing.probe.moments import measure
from probing.probe.tokens import Tokens
from probing.progress import Progress, no_progress
from probing.schema.probe_options import (
    DEFAULT_ESTIMATOR,
    DEFAULT_K,
    Criterion,
    Engine,
    Estimator,
    ProbeOptions,
)
from probing.schema.results import Curves, ValueScores
from probing.stats import metrics

_SMALLEST = 1e-150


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


@dataclass(frozen=True)
class FittedSelection(Selection):
    """With the fit behind it, which is no part of the public surface and may hold gigabytes."""

    probe: Probe | Blend = field(repr=False)
    model: Model | BlendModel = field(repr=False)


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

    Each split is a pair `(X, y)`: vectors of shape (examples, dimensions), which may be memory-mapped, and
    one label for each. The options are those of a request. Bad input raises `DimprobeError`.
    """
    options = ProbeOptions(k, estimator, diagonal, prior_strength, prior_dof, criterion, engine, device)
    selection = select(splits_from_arrays(train, dev, test), options)
    for message in selection.warnings:
        warnings.warn(message, stacklevel=2)
    return Selection(**{each.name: getattr(selection, each.name) for each in fields(Selection)})


def select(splits: Splits, options: ProbeOptions, progress: Progress = no_progress) -> FittedSelection:
    _check_mixed(splits.test, splits.values)
    if not len(splits.dev):
        raise DimprobeError("There are no dev examples.")
    _ = splits.test.extent  # Bad test vectors are refused before the work, not after it.
    model, probe = learn(splits.train, splits.dev, splits.values, options, progress)
    log_probabilities, predictions = probe.score(splits.test, resolve_device(options.device))
    curves = metrics.curves(log_probabilities, predictions, splits.test.labels)
    confusion = metrics.confusion_matrix(predictions[-1], splits.test.labels, len(splits.values))
    messages = cautions([splits.train, splits.dev, splits.test], probe.dimensions, options)
    return FittedSelection(
        values=splits.values,
        dimensions=probe.dimensions,
        curves=curves,
        entropy=float(metrics.entropy(confusion.sum(1))),
        majority_accuracy=float(confusion.sum(1).max() / confusion.sum()),
        full_accuracy=model.full_accuracy(splits.test),
        per_value=metrics.value_scores(confusion, splits.values),
        confusion=confusion.tolist(),
        constant_dimensions=int((~model.candidates).sum()),
        warnings=messages + _overconfidence(curves, options),
        probe=probe,
        model=model,
        test_log_probabilities=log_probabilities,
        test_predictions=predictions,
    )


def learn(
    train: Examples, dev: Examples, values: list[Any], options: ProbeOptions, progress: Progress = no_progress
) -> tuple[Model | BlendModel, Probe | Blend]:
    """The fit, and the probe on the dimensions selected with it. The test split has no way in."""
    _check_labels(train, dev, values, options)
    progress("selecting", 0, options.k)
    device = resolve_device(options.device)
    greedy.check_engine(options.engine, device)
    extents = [part.extent for part in (train, dev) if len(part)]
    if not extents[0].varies.any():
        raise DimprobeError(
            "Every dimension is constant over train. Check the vectors, or try another layer."
        )
    if options.estimator == "blend":
        blend = BlendModel(train, dev, len(values), options, device)
        return blend, blend.select(progress)
    return _learn_gaussians(train, dev, values, options, device, progress)


def _learn_gaussians(
    train: Examples,
    dev: Examples,
    values: list[Any],
    options: ProbeOptions,
    device: torch.device,
    progress: Progress,
) -> tuple[Model, Probe]:
    _check_room(train.width, len(values), options, device)
    if train.extent.sizes.max() < _SMALLEST:
        raise DimprobeError(
            f"No number in the train vectors reaches {_SMALLEST}, so their squares vanish. Scale them up, or "
            "use estimator 'blend'.",
            field="estimator",
        )

    model = fit(train, dev, len(values), options, device)
    steps = min(options.k, int(model.candidates.sum()))
    searches = [model, model.rehearsal.model] if model.rehearsal else [model]
    orders: list[list[int]] = [[] for _ in searches]
    for search, order in zip(searches, orders, strict=True):
        for dimension in greedy.choose(search, steps, options):
            order.append(dimension)
            progress("selecting", sum(map(len, orders)), steps * len(orders))
    probe = model.marginal(orders[0])
    if model.rehearsal:
        probe = replace(probe, temperatures=probe.temperatures * model.rehearsal.optimism(orders[1]))
    if options.estimator == "mle":
        _check_regular(probe, model.gaussians, values)
    return model, probe


def fit(train: Examples, dev: Examples, values: int, options: ProbeOptions, device: torch.device) -> Model:
    if options.cross_fitted:
        return cross_fit(train, dev, values, options, device)
    moments = measure([train], values, device)
    if options.estimator == "map":
        settings = {"prior_dof": options.prior_dof or train.width + 2.0}
        gaussians = posterior_mode(moments, **settings)
    elif options.estimator == "pooled":
        settings = {"prior_strength": options.prior_strength or DEFAULT_PRIOR_STRENGTH}
        gaussians = pooled(moments, **settings)
    else:
        settings, gaussians = {}, maximum_likelihood(moments)
    if options.diagonal:
        gaussians = gaussians.decorrelated(1)
    held_out = Tokens(dev, device)
    held_out.pin()
    return Model(
        gaussians,
        [Fold(gaussians, held_out)],
        train.extent.varies,
        settings,
        moments.scatters.nbytes,
    )


def _check_labels(train: Examples, dev: Examples, values: list[Any], options: ProbeOptions) -> None:
    counts = np.bincount(train.labels, minlength=len(values))
    if counts.min() < 2:
        raise DimprobeError(
            f"Value {values[counts.argmin()]!r} has {counts.min()} training example(s), and a Gaussian "
            "needs at least 2. Leave that value out (in a request, raise min_types)."
        )
    _check_mixed(train, values)
    if not options.cross_fitted and not len(dev):
        raise DimprobeError("There are too few examples or groups to set a dev split aside. Add some.")
    if options.cross_fitted and train.groups is not None and dev.groups is not None:
        labels, groups = (
            np.concatenate([train.labels, dev.labels]),
            np.concatenate([train.groups, dev.groups]),
        )
        for index, value in enumerate(values):
            if not np.ptp(groups[labels == index]):
                raise DimprobeError(
                    f"Value {value!r} occurs in one group only, so no other group can show whether it "
                    "generalises. Leave that value out, or use smaller groups."
                )


def _check_mixed(examples: Examples, values: list[Any]) -> None:
    if not len(examples):
        raise DimprobeError(f"There are no {examples.name} examples.")
    if not np.ptp(examples.labels):
        raise DimprobeError(
            f"Every {examples.name} example has the value {values[examples.labels[0]]!r}, and with one class "
            "there is nothing to tell apart. Add examples of another value."
        )


def _check_regular(probe: Probe, gaussians: Gaussians, values: list[Any]) -> None:
    floors = gaussians.floor[probe.dimensions].cpu().numpy()
    singular = np.argwhere(2 * floors[:, None] > probe.factors.diagonal(axis1=1, axis2=2).T ** 2)
    if len(singular):
        step, value = singular[0]
        raise DimprobeError(
            f"The mle covariance of value {values[value]!r} ({gaussians.moments.counts[value]:.0f} training "
            f"examples) is singular at step {step + 1}: dimension {probe.dimensions[step]} is constant there, or "
            f"follows from those before it. Use estimator 'pooled'{f', or k = {step}' if step else ''}.",
            field="estimator",
        )


def _check_room(width: int, values: int, options: ProbeOptions, device: torch.device) -> None:
    # A scatter for each value, and two more to work in.
    needed = 8 * (values + 2) * width**2
    free = psutil.virtual_memory().available if device.type == "cpu" else torch.cuda.mem_get_info(device)[1]
    if needed > free:
        raise DimprobeError(
            f"The {options.estimator} estimator needs {needed / 1e9:,.0f} GB for {values} covariances of "
            f"{width:,} dimensions, and {free / 1e9:.0f} GB is available. Use estimator 'blend', which forms none.",
            field="estimator",
        )


def cautions(parts: Sequence[Examples], dimensions: list[int], options: ProbeOptions) -> list[str]:
    """What a reader should know of these vectors, of which train's come first."""
    messages, train, robust = [], parts[0], options.estimator == "blend"
    remedy = f"That can wreck the {options.estimator} estimator: use estimator 'blend'."
    if len(dimensions) < options.k:
        others = "the others are constant, or copies of these" if robust else "no others vary"
        messages.append(f"Selection stopped at {len(dimensions)} of {options.k} dimensions: {others}.")
    for part in filter(len, parts):
        sizes = part.extent.sizes
        if count := (sizes > outlier_size(train)).sum():
            messages.append(
                f"Outliers: {count:,} of the {len(part):,} {part.name} vectors hold a number over {OUTLIER} times "
                f"the usual largest (up to {sizes.max():.3g}, in row {part.rows[sizes.argmax()]}). "
                + ("They were kept, with their influence limited." if robust else remedy)
            )
    if not robust:
        columns = train.take(slice(None, None, -(-len(train) // 2000))).columns(dimensions)
        if count := ((columns == 0).mean(0) > 0.9).sum():
            messages.append(f"{count} of the selected dimensions are sparse: over 90% zeros. {remedy}")
        filled = columns.T[columns.any(0)]
        if count := len(filled) - len(np.unique(filled, axis=0)):
            messages.append(
                f"{count} of the selected dimensions are duplicates of others. Estimator 'blend' skips those."
            )
    return messages


def _overconfidence(curves: Curves, options: ProbeOptions) -> list[str]:
    if options.estimator != "map" or min(curves.nmi) >= 0:
        return []
    return [
        f"NMI is negative (down to {min(curves.nmi):.2f}): the paper's estimator is overconfident on small "
        "training sets, so this does not show that the information is absent. Use the default estimator, 'blend'."
    ]
