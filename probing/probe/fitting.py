"""Fitting the estimator that the options name."""

import torch

from probing.probe import estimators
from probing.probe.crossfit import cross_fit
from probing.probe.examples import Examples
from probing.probe.model import Fold, Model
from probing.probe.moments import measure, varying_dimensions
from probing.probe.options import ProbeOptions
from probing.probe.reading import Tokens


def fit(train: Examples, dev: Examples, values: int, options: ProbeOptions, device: torch.device) -> Model:
    if options.estimator in ("crossfit", "student"):
        return cross_fit(train, dev, values, options, device)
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
        gaussians = gaussians.decorrelated(1)
    held_out = Tokens(dev, device)
    held_out.pin()
    return Model(
        gaussians,
        [Fold(gaussians, held_out)],
        varying_dimensions(train, device),
        settings,
        moments.scatters.nbytes,
    )
