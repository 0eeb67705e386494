"""Warnings for the reader of a selection."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import chdtri, log_softmax, rel_entr

from probing.probe.examples import OUTLIER, Examples, outlier_size
from probing.probe.target import Splits
from probing.schema.curves import Curves
from probing.schema.probe_options import ProbeOptions
from probing.stats.bootstrap import Floats
from probing.stats.metrics import entropy

_SAMPLED = 2000
_CLEARLY_NEGATIVE = -0.05
# Shares differ if that costs this much NMI, and chance would do as much this seldom.
_COSTLY_SHIFT, _SHIFT_BY_CHANCE = 0.03, 0.001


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
        columns = train.take(slice(None, None, math.ceil(len(train) / _SAMPLED))).columns(dimensions)
        if count := ((columns == 0).mean(0) > 0.9).sum():
            messages.append(f"{count} of the selected dimensions are sparse: over 90% zeros. {remedy}")
        filled = columns.T[columns.any(0)]
        if count := len(filled) - len(np.unique(filled, axis=0)):
            messages.append(
                f"{count} of the selected dimensions are duplicates of others. Estimator 'blend' skips those."
            )
    return messages


def shifted_shares(splits: Splits, log_priors: Floats, log_proba: Callable[[], Floats]) -> list[str]:
    """NMI charges a probe for expecting train's shares of the values. `log_proba` is test's: (examples, values)."""
    labels, priors = splits.test.labels, np.exp(log_priors)
    shares = np.bincount(labels, minlength=len(priors)) / len(labels)
    divergence, nats = rel_entr(shares, priors).sum(), entropy(shares) * np.log(2)
    by_chance = chdtri(len(priors) - 1, _SHIFT_BY_CHANCE) / (2 * len(labels))
    if divergence < max(_COSTLY_SHIFT * nats, by_chance):
        return []
    corrected = log_softmax(log_proba() + np.log(shares.clip(min=1e-300)) - log_priors, axis=1)
    nmi, most = 1 + corrected[np.arange(len(labels)), labels].mean() / nats, (shares - priors).argmax()
    return [
        f"The values' shares differ between train and test: {splits.target.values[most]!r} is {priors[most]:.0%} of "
        f"train and {shares[most]:.0%} of test. That lowers NMI, but not AUROC. With the priors corrected to test's "
        f"shares, NMI is {nmi:z.2f}."
    ]


def overconfidence(curves: Curves, options: ProbeOptions) -> list[str]:
    if options.estimator == "map" and min(curves.nmi) < 0:
        return [
            f"NMI is negative (down to {min(curves.nmi):.2f}): the paper's estimator is overconfident on small "
            "training sets, so this does not show that the information is absent. Use the default estimator, 'blend'."
        ]
    if curves.nmi[-1] < _CLEARLY_NEGATIVE:
        return [
            f"NMI is negative ({curves.nmi[-1]:.2f}): the probe trusts a pattern that the test examples lack. Read it "
            "as zero. Either there are too few examples, or test differs from train."
        ]
    return []
