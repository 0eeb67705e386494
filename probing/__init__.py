"""Find the dimensions of word vectors that encode a grammatical attribute."""

from typing import TYPE_CHECKING, Any

from probing.errors import DimprobeError

if TYPE_CHECKING:
    from probing.probe.selection import select_dimensions

__all__ = ["DimprobeError", "select_dimensions"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the API, the client and `--help` never load torch.
    if name == "select_dimensions":
        from probing.probe.selection import select_dimensions

        return select_dimensions
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
