"""Find the dimensions of word vectors that encode a grammatical attribute."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from probing.errors import DimprobeError

if TYPE_CHECKING:
    from probing.data.reading import treebank_sentences
    from probing.probe.selection import select_dimensions

__all__ = ["DimprobeError", "select_dimensions", "treebank_sentences"]

# Imported on first use, so that the API, the client and `--help` never load torch.
_MODULES = {"select_dimensions": "probing.probe.selection", "treebank_sentences": "probing.data.reading"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(_MODULES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
