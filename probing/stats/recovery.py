"""How far patches move a model's preference D between two answers: shares of a whole, with intervals."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probing.schema.fields import Interval
from probing.stats.bootstrap import MIN_SENTENCES, QUANTILES, Floats, batch_sizes, sentence_totals

Shares = tuple[list[float], list[Interval] | None]


@dataclass(frozen=True)
class Resampling:
    """A Bayesian bootstrap over groups of pairs.

    A few test pairs may hold none of the rare ones that behave otherwise, and resampling cannot see what is absent.
    Each end of an interval therefore comes from the groups and one more, at that end of the scale (after Gaffke).
    """

    groups: NDArray[np.int64]  # (pairs,)
    resamples: int
    seed: int

    def shares(self, parts: Floats, wholes: Floats) -> Shares:
        """The sum of each row of `parts`, (ways, pairs), over that of `wholes`."""
        totals = sentence_totals(np.vstack([wholes, parts]), self.groups)
        whole, shares = totals[:, 0].mean(), totals[:, 1:].sum(0) / totals[:, 0].sum()
        if not self.resamples or len(totals) < MIN_SENTENCES:
            return shares.tolist(), None
        random, sizes = np.random.default_rng(self.seed), batch_sizes(self.resamples, len(totals))
        sums = np.concatenate([random.exponential(size=(size, len(totals))) @ totals for size in sizes])
        added = whole * random.exponential(size=(self.resamples, 1))
        strays = shares + (totals[:, 1:] - shares * totals[:, :1]) / whole
        low, high = (
            np.quantile((sums[:, 1:] + added * end) / (sums[:, :1] + added), quantile, axis=0)
            for end, quantile in zip(
                (strays.min(0, initial=0), strays.max(0, initial=1)), QUANTILES, strict=True
            )
        )
        return shares.tolist(), list(
            zip(np.minimum(low, shares).tolist(), np.maximum(high, shares).tolist(), strict=True)
        )

    def rates(self, events: NDArray[np.bool_]) -> Shares:
        """The share of pairs in each row of `events`."""
        rates, intervals = self.shares(events.astype(np.float64), np.ones(len(self.groups)))
        return rates, intervals and [(max(low, 0.0), min(high, 1.0)) for low, high in intervals]
