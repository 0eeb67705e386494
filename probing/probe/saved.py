"""The file in which a fitted probe is kept: safetensors, with the rest in its header."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from probing.errors import DimprobeError
from probing.probe.classes.experts import Blend
from probing.probe.numbers.regression import Regression
from probing.schema.probe_request import DEFAULT_ESTIMATOR

if TYPE_CHECKING:
    from probing.probe.gaussian.model import GaussianProbe

AnyProbe: TypeAlias = "GaussianProbe | Blend | Regression"

PROBE_FILE = "probe.safetensors"
_DAMAGE = (OSError, LookupError, RuntimeError, TypeError, ValueError, safetensors.SafetensorError)


def as_bytes(probe: AnyProbe, header: Mapping[str, str]) -> bytes:
    own = {"dimensions": json.dumps(probe.dimensions), "format_version": str(probe.format_version)}
    # safetensors stores an array's memory as it lies, whatever its strides.
    arrays = {name: np.array(array, order="C") for name, array in probe.arrays().items()}
    return safetensors.numpy.save(arrays, {**header, **own})


def to_file(
    path: str | PathLike[str],
    probe: AnyProbe,
    options: Mapping[str, Any],
    values: list[Any],
    width: int | None,
    metadata: Mapping[str, str],
) -> None:
    own = {"values": values, "options": dict(options), "width": width}
    header = {key: json.dumps(value, default=np.generic.item) for key, value in own.items()}
    Path(path).write_bytes(
        as_bytes(probe, {**metadata, **header, "estimator": options.get("estimator", DEFAULT_ESTIMATOR)})
    )


def from_file(path: str | PathLike[str]) -> tuple[AnyProbe, dict[str, str]]:
    """The probe and the header."""
    with safetensors.safe_open(path, "numpy") as file:
        header, arrays = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return from_arrays(path, int(header["format_version"]), json.loads(header["dimensions"]), arrays), header


def from_arrays(
    source: object, version: int, dimensions: list[int], arrays: dict[str, NDArray[Any]]
) -> AnyProbe:
    from probing.probe.gaussian.model import GaussianProbe  # noqa: PLC0415 (torch, which writing does not need)

    formats: dict[int, type[AnyProbe]] = {
        kind.format_version: kind for kind in (GaussianProbe, Blend, Regression)
    }
    if version > max(formats):
        raise DimprobeError(
            f"{source} has format {version}, from a later release. Upgrade dimprobe to read it."
        )
    return formats[version].from_arrays(dimensions, arrays)


@contextmanager
def refusing_damage(source: object) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        if isinstance(error, DimprobeError) and str(error).startswith(str(source)):
            raise
        raise DimprobeError(
            f"{source} is not a whole saved probe ({error!r}). Check the path, or save or download it again."
        ) from None
