"""Fit the Gaussians, select with them, and refuse what they cannot do."""

from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import torch

from probing.devices import resolve_device
from probing.errors import DimprobeError
from probing.probe.examples import Examples
from probing.probe.gaussian import greedy
from probing.probe.gaussian.classifier import Probe
from probing.probe.gaussian.crossfit import cross_fit
from probing.probe.gaussian.gaussians import (
    DEFAULT_PRIOR_STRENGTH,
    Gaussians,
    maximum_likelihood,
    pooled,
    posterior_mode,
)
from probing.probe.gaussian.model import Fold, GaussianModel
from probing.probe.gaussian.moments import measure
from probing.probe.gaussian.tokens import Tokens
from probing.progress import Progress
from probing.schema.probe_options import ProbeOptions

_SMALLEST = 1e-150


def learn_gaussians(
    train: Examples,
    dev: Examples,
    values: list[Any],
    options: ProbeOptions,
    progress: Progress,
) -> tuple[GaussianModel, Probe]:
    device = resolve_device(options.device)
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


def fit(
    train: Examples, dev: Examples, values: int, options: ProbeOptions, device: torch.device
) -> GaussianModel:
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
    folds = [Fold(gaussians, held_out)]
    return GaussianModel(gaussians, folds, train.extent.varies, settings, moments.scatters.nbytes)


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
