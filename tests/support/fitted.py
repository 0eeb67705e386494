"""`select_dimensions` with the fit that it keeps from its callers."""

from probing.probe.arrays import splits_from_arrays
from probing.probe.options import ProbeOptions
from probing.probe.selection import select


def fitted_selection(train, dev, test, **options):
    return select(splits_from_arrays(train, dev, test), ProbeOptions(**options))
