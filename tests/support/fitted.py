"""A selection on arrays, with the fit behind it."""

from types import SimpleNamespace

from probing.probe.selection import select, selection_of, splits_from_arrays
from probing.schema.probe_request import ProbeOptions


def fitted_selection(train, dev, test, **options):
    options = ProbeOptions(**options)
    found = select(splits_from_arrays(train, dev, test), options)
    return SimpleNamespace(**vars(selection_of(found, options)), probe=found.probe, model=found.model)
