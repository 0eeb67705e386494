"""Fitting the chosen estimator, and deciding which held-out tokens will judge the candidates."""

from dataclasses import dataclass

import torch

from probing.probe import estimators
from probing.probe.classifier import Probe, marginal
from probing.probe.estimators import Gaussians
from probing.probe.examples import Examples
from probing.probe.moments import measure
from probing.probe.options import ProbeOptions
from probing.probe.reading import Tokens


@dataclass(frozen=True)
class Fold:
    gaussians: Gaussians
    held_out: Tokens


@dataclass(frozen=True)
class Model:
    """A probe of every subset of the dimensions. It has never seen the test split."""

    gaussians: Gaussians
    folds: list[Fold]
    settings: dict[str, float]
    fitted_on_dev: bool = False

    def marginal(self, dimensions: list[int]) -> Probe:
        return marginal(self.gaussians, list(dimensions))


def fit(train: Examples, dev: Examples, values: int, options: ProbeOptions, device: torch.device) -> Model:
    moments = measure([train], values, device)
    if options.estimator == "map":
        settings = {"prior_dof": options.prior_dof or train.width + 2.0}
        gaussians = estimators.posterior_mode(moments, **settings)
    elif options.estimator == "pooled":
        settings = {"prior_strength": options.prior_strength or estimators.DEFAULT_PRIOR_STRENGTH}
        gaussians = estimators.pooled(moments, **settings)
    else:
        settings, gaussians = {}, estimators.maximum_likelihood(moments)
    if options.diagonal:
        gaussians = gaussians.diagonal()
    held_out = Tokens(dev, device)
    held_out.pin()
    return Model(gaussians, [Fold(gaussians, held_out)], settings)
