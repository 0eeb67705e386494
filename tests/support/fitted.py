"""`select_dimensions` with the fit that it keeps from its callers."""

from probing.probe.given_arrays import splits_from_arrays
from probing.probe.selection import select
from probing.schema.probe_options import ProbeOptions


def fitted_selection(train, dev, test, **options):
    return select(splits_from_arrays(train, dev, test), ProbeOptions(**options))
