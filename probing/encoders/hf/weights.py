"""Which files of a Hugging Face model hold its weights, and whether they are safe to load."""

import json
from collections.abc import Collection
from pathlib import Path

from probing.errors import DimprobeError

SAFE = ("model.safetensors", "model.safetensors.index.json")
PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def choose_weights(model: str, files: Collection[str], allow_pickle: bool) -> str:
    """The file of weights, or the index of their shards."""
    found = next((name for name in (*SAFE, *PICKLED) if name in files), None)
    if found is None:
        raise DimprobeError(
            f"{model} has no PyTorch weights: none of {', '.join((*SAFE, *PICKLED))}.", field="model"
        )
    if found in PICKLED and not allow_pickle:
        raise DimprobeError(
            f"{model} has only pickled weights ({found}), and loading a pickle can run code. Convert them to "
            "safetensors with save_pretrained, or, if you trust them, use `dimprobe run --allow-pickle`.",
            field="model",
        )
    return found


def shards(weights: Path) -> list[str]:
    """The names of the files behind `weights`: itself, or those that it indexes."""
    if not weights.name.endswith(".index.json"):
        return [weights.name]
    try:
        names = sorted({str(name) for name in json.loads(weights.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DimprobeError(
            f"{weights} is not an index of weights. Save the model again.", field="model"
        ) from None
    # transformers opens whatever an index names, and unpickles it unless it ends in .safetensors.
    suffix = Path(weights.name.removesuffix(".index.json")).suffix
    if strays := [name for name in names if Path(name).name != name or not name.endswith(suffix)]:
        raise DimprobeError(
            f"{weights} names {strays[0]!r}, which is not a {suffix} file beside it. Save the model again.",
            field="model",
        )
    return names


def has_weights(folder: Path, names: Collection[str]) -> bool:
    """Whether one of these files is in the folder, with all its shards."""
    present = (folder / name for name in names if (folder / name).is_file())
    return any(all((folder / shard).is_file() for shard in shards(weights)) for weights in present)
