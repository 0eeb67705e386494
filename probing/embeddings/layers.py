"""Turning a request's `layers` into layer numbers."""

from typing import Literal

from probing.errors import DimprobeError

LayerRequest = list[int] | Literal["last", "all"]


def resolve_layers(request: LayerRequest, available: list[int], model: str) -> list[int]:
    """The layers asked for, in ascending order. `available` is ascending too."""
    if request == "last":
        return available[-1:]
    if request == "all":
        return available
    if unknown := sorted(set(request) - set(available)):
        raise DimprobeError(
            f"{model} has no layer {', '.join(map(str, unknown))}. {_describe(available)}.", field="layers"
        )
    return sorted(set(request))


def _describe(available: list[int]) -> str:
    first, last = available[0], available[-1]
    if first == last:
        return f"Its only layer is {first}"
    if last - first + 1 == len(available):
        return f"Its layers are {first} to {last}"
    return f"Its layers are {', '.join(map(str, available))}"
