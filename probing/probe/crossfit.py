"""The `crossfit` and `student` estimators: `pooled`, made to get more from a small treebank.

Train and dev are one pool, and each fold of it judges candidates under a fit to the rest, so selection
sees every token and not a small dev set alone. The constants were tuned as docs/method.md describes.
"""

from dataclasses import replace

import torch

from probing.probe.estimators import Gaussians, pooled
from probing.probe.examples import Examples
from probing.probe.folds import Remainder, Share, deal
from probing.probe.model import Fold, Model, Rehearsal
from probing.probe.moments import Statistics, measure, varying_dimensions
from probing.probe.options import ProbeOptions
from probing.probe.reading import Tokens

FOLDS = 5
PRIOR_STRENGTH = 1000.0
# More held-out tokens than this cost time and memory in proportion, and the fit still uses them all.
MAX_HELD_OUT = 20_000
# Correlations shrink as if this many tokens had shown none.
UNCORRELATED_TOKENS = 1500
# A soft likelihood keeps a few confident mistakes from deciding a step.
SELECTION_TEMPERATURE = 2.5
_MAX_DOF = 200.0


def cross_fit(
    train: Examples, dev: Examples, values: int, options: ProbeOptions, device: torch.device
) -> Model:
    whole = measure([train, dev], values, device)
    shares = []
    for examples in deal([train, dev], FOLDS, MAX_HELD_OUT):
        tokens = Tokens(examples, device)
        tokens.pin()
        shares.append(Share(tokens, whole))
    settings = {"prior_strength": options.prior_strength or PRIOR_STRENGTH}
    if options.estimator == "student":
        settings["dof"] = _degrees_of_freedom(shares)

    def estimate(statistics: Statistics) -> Gaussians:
        share = (
            1
            if options.diagonal
            else UNCORRELATED_TOKENS / (UNCORRELATED_TOKENS + statistics.counts.sum().item())
        )
        return replace(
            pooled(statistics, settings["prior_strength"]).decorrelated(share), dof=settings.get("dof")
        )

    def fold(share: Share, *also_without: Share) -> Fold:
        return Fold(estimate(Remainder(whole, [share, *also_without])), share.tokens)

    model = Model(
        estimate(whole),
        [fold(share) for share in shares],
        varying_dimensions(train, device),
        settings,
        size_in_bytes=whole.scatters.nbytes + sum(share.size_in_bytes for share in shares),
        cross_fitted=True,
        selection_temperature=SELECTION_TEMPERATURE,
    )
    # With fewer examples of a value than folds, leaving out two folds could leave none.
    if whole.counts.min() < FOLDS:
        return model
    audience = model.folds[-1]
    rehearsed = replace(
        model, gaussians=audience.gaussians, folds=[fold(share, shares[-1]) for share in shares[:-1]]
    )
    return replace(model, rehearsal=Rehearsal(rehearsed, audience))


def _degrees_of_freedom(shares: list[Share]) -> float:
    """By the method of moments: a Student-t's excess kurtosis is `6 / (ν − 4)`."""
    counts, squares, fourth_powers = (
        torch.stack([getattr(share, name) for share in shares]).sum(0)
        for name in ("counts", "squares", "fourth_powers")
    )
    kurtosis = (counts[:, None] * fourth_powers / squares**2).nanmean(1)
    excess = ((kurtosis * counts).nansum() / counts.sum() - 3).item()
    return 4 + 6 / max(excess, 6 / (_MAX_DOF - 4))
