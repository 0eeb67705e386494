"""Find the neurons of a model that encode a label, and those that it relies on."""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

from probing.errors import DimprobeError

if TYPE_CHECKING:
    from probing.api import (
        ablate,
        activations,
        answer,
        cards,
        load,
        monitor,
        patch,
        run,
        steer,
        study,
        transfer,
    )
    from probing.operations.inputs import treebank_sentences
    from probing.probe.estimator import DimensionProbe, DimensionRegressor
    from probing.probe.selection import select_dimensions

__version__ = "0.3.0"
__all__ = [
    "DimensionProbe",
    "DimensionRegressor",
    "DimprobeError",
    "ablate",
    "activations",
    "answer",
    "cards",
    "load",
    "monitor",
    "patch",
    "run",
    "select_dimensions",
    "steer",
    "study",
    "transfer",
    "treebank_sentences",
]

# Imported on first use, so that the API, the client and `--help` never load torch. The rest are in `probing.api`.
_MODULES = {
    "DimensionProbe": "probing.probe.estimator",
    "DimensionRegressor": "probing.probe.estimator",
    "select_dimensions": "probing.probe.selection",
    "treebank_sentences": "probing.operations.inputs",
}


def __getattr__(name: str) -> Any:
    if name in __all__:
        # The Hub's client would have a notebook ask for widgets, for bars that we never show.
        with warnings.catch_warnings(action="ignore"):
            import_module("tqdm.auto")
        return getattr(import_module(_MODULES.get(name, "probing.api")), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
