"""The paper's probe: fit a Gaussian per value on train, and select dimensions on dev."""

from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import torch

from probing.devices import resolve_device
from probing.errors import DimprobeError
from probing.probe.examples import Examples
from probing.probe.gaussian.classifier import GaussianProbe, marginal
from probing.probe.gaussian.full_width import full_accuracy
from probing.probe.gaussian.gaussians import Gaussians, maximum_likelihood, posterior_mode
from probing.probe.gaussian.greedy import choose
from probing.probe.gaussian.moments import measure
from probing.probe.gaussian.tokens import Tokens
from probing.probe.target import Outline
from probing.progress import Progress
from probing.schema.probe_options import ProbeOptions

_SMALLEST = 1e-150


class GaussianModel:
    """A Gaussian's marginal is part of its mean and covariance, so one fit is a probe of every subset of dimensions."""

    def __init__(self, train: Examples, dev: Examples, values: list[Any], options: ProbeOptions) -> None:
        device = resolve_device(options.device)
        _check_room(train.width, len(values), options, device)
        if train.extent.sizes.max() < _SMALLEST:
            raise DimprobeError(
                f"No number in the train vectors reaches {_SMALLEST}, so their squares vanish. Scale them up, or "
                "use estimator 'blend'.",
                field="estimator",
            )
        self._train, self._values, self._options = train, values, options
        self.device = device.type
        self.settings: dict[str, float] = {}
        moments = measure([train], len(values), device)
        if options.estimator == "map":
            self.settings["prior_dof"] = options.prior_dof or train.width + 2.0
            gaussians = posterior_mode(moments, self.settings["prior_dof"])
        else:
            gaussians = maximum_likelihood(moments)
        self.gaussians = gaussians.diagonal() if options.diagonal else gaussians
        self.dev = Tokens(dev, device)
        self.dev.pin()

    def select(self, progress: Progress) -> GaussianProbe:
        candidates = self._train.candidates()
        steps, columns = min(self._options.k, int(candidates.sum())), []
        for column in choose(self.gaussians, self.dev, candidates, steps, self._options):
            columns.append(column)
            progress("selecting", len(columns), steps)
        if self._options.estimator == "mle":
            _check_regular(marginal(self.gaussians, columns), self.gaussians, self._values)
        return self.marginal(self._train.dimensions[columns].tolist())

    def marginal(self, dimensions: list[int]) -> GaussianProbe:
        probe = marginal(self.gaussians, self._train.places(list(dimensions)))
        return replace(probe, dimensions=list(dimensions))

    def outline(self, dimensions: list[int]) -> Outline:
        probe = self.marginal(dimensions)
        return Outline(probe.means, probe.covariances)

    def full_accuracy(self, test: Examples) -> float | None:
        """None where only a shortlist of the dimensions was kept."""
        if test.shortlist:
            return None
        tokens = Tokens(test, self.gaussians.means.device)
        tokens.pin()
        return full_accuracy(self.gaussians, tokens)


def _check_regular(probe: GaussianProbe, gaussians: Gaussians, values: list[Any]) -> None:
    floors = gaussians.floor[probe.dimensions].cpu().numpy()
    singular = np.argwhere(2 * floors[:, None] > probe.factors.diagonal(axis1=1, axis2=2).T ** 2)
    if len(singular):
        step, value = singular[0]
        raise DimprobeError(
            f"The mle covariance of value {values[value]!r} ({gaussians.moments.counts[value]:.0f} training "
            f"examples) is singular at step {step + 1}: dimension {probe.dimensions[step]} is constant there, or "
            f"follows from those before it. Use estimator 'blend'{f', or k = {step}' if step else ''}.",
            field="estimator",
        )


def _check_room(width: int, values: int, options: ProbeOptions, device: torch.device) -> None:
    # A scatter for each value, and two more to work in.
    needed = 8 * (values + 2) * width**2
    free = psutil.virtual_memory().available if device.type == "cpu" else torch.cuda.mem_get_info(device)[1]
    if needed > free:
        raise DimprobeError(
            f"The {options.estimator} estimator needs {needed / 1e9:,.0f} GB for {values} covariances of "
            f"{width:,} dimensions, and {free / 1e9:.0f} GB is available. Use estimator 'blend', which forms "
            "none, or name one layer.",
            field="estimator",
        )
