"""95% intervals for means whose observations come in groups: a prompt's samples, or a text's sub-tokens."""

from math import sqrt

from scipy.special import stdtrit

from probing.stats.bootstrap import Floats

_FEWEST_GROUPS = 5


def ratio_interval(sums: Floats, sizes: Floats) -> tuple[float, float] | None:
    """Of the mean over all observations, from each group's sum and size. None with too few groups."""
    if (groups := len(sums)) < _FEWEST_GROUPS:
        return None
    mean = float(sums.sum() / sizes.sum())
    reach = float(stdtrit(groups - 1, 0.975) * (sums - mean * sizes).std(ddof=1) * sqrt(groups) / sizes.sum())
    return mean - reach, mean + reach


def share_interval(verdicts: Floats) -> tuple[float, float] | None:
    """Wilson's, for as many independent verdicts as these are worth. They are 0 or 1: (groups, samples)."""
    if (groups := len(verdicts)) < _FEWEST_GROUPS:
        return None
    share, variance = float(verdicts.mean()), float(verdicts.mean(1).var(ddof=1)) / groups
    worth = min(max(share * (1 - share) / variance, groups), verdicts.size) if variance else groups
    pull = float(stdtrit(groups - 1, 0.975)) ** 2 / worth
    reach = sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max(0, (share + pull / 2 - reach) / (1 + pull)), min(1, (share + pull / 2 + reach) / (1 + pull))
