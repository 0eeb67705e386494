"""How far patches move a model's preference D between two answers."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from probing.errors import DimprobeError
from probing.schema.patches import Interval, WholeSite
from probing.stats.bootstrap import MIN_SENTENCES, QUANTILES, resampled_totals, sentence_totals
from probing.stats.metrics import Floats


class Recovery(NamedTuple):
    """One entry for each way of patching."""

    recovery: list[float]
    flipped: list[float]
    recovery_intervals: list[Interval] | None = None
    flipped_intervals: list[Interval] | None = None

    def part(self, start: int, stop: int) -> "Recovery":
        return Recovery(*(each and each[start:stop] for each in self))  # type: ignore[arg-type]

    def first(self) -> WholeSite:
        return WholeSite(
            recovery=self.recovery[0],
            flipped=self.flipped[0],
            recovery_interval=self.recovery_intervals[0] if self.recovery_intervals else None,
            flipped_interval=self.flipped_intervals[0] if self.flipped_intervals else None,
        )


def measure_recovery(
    clean: Floats, other: Floats, patched: Floats, groups: NDArray[np.int64], resamples: int, seed: int
) -> Recovery:
    """`patched` is (ways, pairs). Groups of pairs are resampled whole."""
    if (clean - other).sum() <= 0:
        raise DimprobeError(
            "On average the model does not prefer the answers that these pairs call for, so there is no behaviour "
            "to explain. Check that the answers' columns are not swapped, or use another model.",
            field="pairs",
        )
    totals = sentence_totals(
        np.vstack([clean - other, np.ones_like(clean), clean - patched, (clean > 0) != (patched > 0)]), groups
    )

    def shares(sums: Floats) -> tuple[Floats, Floats]:
        moved, flips = np.split(sums[..., 2:], 2, axis=-1)
        return moved / sums[..., :1], flips / sums[..., 1:2]

    recovery, flipped = shares(totals.sum(0))
    if not resamples or len(totals) < MIN_SENTENCES:
        return Recovery(recovery.tolist(), flipped.tolist())
    sums = resampled_totals(totals, resamples, np.random.default_rng(seed))
    intervals = (list(map(tuple, np.quantile(each, QUANTILES, axis=0).T.tolist())) for each in shares(sums))
    return Recovery(recovery.tolist(), flipped.tolist(), *intervals)
