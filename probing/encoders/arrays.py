"""Precomputed vectors in .npy and safetensors files, mapped rather than copied."""

import json
import re
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from probing.encoders.cache.entry import Entry, Manifest
from probing.encoders.cache.filling import read_or_fill, writing
from probing.encoders.encoder import Embedding, Sentences, first_bad_row, not_finite, resolve_layers
from probing.errors import DimprobeError
from probing.io.disk import file_digest
from probing.progress import Progress
from probing.schema.probe_request import EmbeddingSettings

WORD_ORDER = (
    "There must be one vector for each word of the files, in the order train, dev, test, as "
    "probing.treebank_sentences gives them. A multiword token counts as one word, and an empty node as none."
)

# NumPy has no bfloat16. Its bits are the upper half of a float32's.
_BFLOAT16 = np.dtype([("bits", "<u2")])
_SAFETENSORS_TYPES: dict[str, np.dtype] = {
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
    "BF16": _BFLOAT16,
}
_LAYER_NAME = re.compile(r"(?:layer[-_.]?)?(\d{1,6})")
_BLOCK_ROWS = 4096


def embed_from_array(
    sentences: Sentences, path: Path, settings: EmbeddingSettings, progress: Progress
) -> Embedding:
    stored = _map_npy(path) if path.suffix.lower() == ".npy" else _map_safetensors(path)
    layers = {
        layer: stored[layer] for layer in resolve_layers(settings.layers, sorted(stored), settings.model)
    }
    words = sum(map(len, sentences))
    for vectors in layers.values():
        if len(vectors) != words:
            raise DimprobeError(
                f"{path} has {len(vectors):,} vectors, and the treebank has {words:,} words. {WORD_ORDER} The "
                "shape is (words, width) or (layers, words, width).",
                field="model",
            )
    embedding = Embedding(layers, np.arange(words), file_digest(path))
    if any(vectors.dtype == _BFLOAT16 or not vectors.dtype.isnative for vectors in layers.values()):
        embedding = _as_float32(embedding, sorted(stored), sentences, settings, progress)
    for done, (layer, vectors) in enumerate(embedding.layers.items(), 1):
        if (word := first_bad_row(vectors)) is not None:
            raise not_finite(settings.model, layer, sentences, word, "Compute the vectors again, in float32.")
        progress("reading vectors", done, len(layers))
    return embedding


def _map_npy(path: Path) -> dict[int, np.ndarray]:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, OverflowError) as error:
        raise DimprobeError(
            f"{path} is cut short, or is not a plain .npy array ({error}). Save one array of floats with "
            "numpy.save.",
            field="model",
        ) from None
    if array.dtype.kind != "f" or array.itemsize > 8:
        raise _not_floats(path, str(array.dtype))
    return _split_layers(array, path)


def _map_safetensors(path: Path) -> dict[int, np.ndarray]:
    try:
        with safe_open(path, framework="numpy") as checked:
            names = checked.keys()
    except SafetensorError as error:
        raise DimprobeError(
            f"{path} is cut short, or is not a safetensors file ({error}). Save it again.", field="model"
        ) from None
    numbered = {int(match[1]): name for name in names if (match := _LAYER_NAME.fullmatch(name))}
    if len(names) != 1 and not 0 < len(numbered) == len(names):
        raise DimprobeError(
            f"{path} holds {len(names)} tensors ({', '.join(names[:5])}). It should hold one, or one for each "
            "layer, named like layer_12. For a Hugging Face model, name its folder.",
            field="model",
        )
    if not numbered:
        return _split_layers(_map_tensor(path, names[0]), path)
    return {layer: _checked(_map_tensor(path, name), path, ranks=(2,)) for layer, name in numbered.items()}


def _map_tensor(path: Path, name: str) -> np.ndarray:
    # The library has checked this header, but hands NumPy only copies.
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        tensor = json.loads(file.read(header_bytes))[name]
    if tensor["dtype"] not in _SAFETENSORS_TYPES:
        raise _not_floats(path, tensor["dtype"])
    offset = 8 + header_bytes + tensor["data_offsets"][0]
    return np.memmap(path, _SAFETENSORS_TYPES[tensor["dtype"]], "r", offset, tuple(tensor["shape"]))


def _split_layers(array: np.ndarray, path: Path) -> dict[int, np.ndarray]:
    return {0: array} if _checked(array, path, ranks=(2, 3)).ndim == 2 else dict(enumerate(array))


def _checked(array: np.ndarray, path: Path, ranks: tuple[int, ...]) -> np.ndarray:
    if array.ndim not in ranks or not array.size:
        shapes = "(words, width)" + (" or (layers, words, width)" if 3 in ranks else "")
        raise DimprobeError(f"{path} has the shape {array.shape}. It should be {shapes}.", field="model")
    return array


def _as_float32(
    mapped: Embedding,
    available: list[int],
    sentences: Sentences,
    settings: EmbeddingSettings,
    progress: Progress,
) -> Embedding:
    """A copy in the cache, for types that NumPy or torch cannot compute with."""
    entry = Entry.of(sentences, mapped.revision, holds="converted")
    words = len(mapped.row_of_word)

    def fill() -> None:
        manifest = Manifest(
            model=settings.model, revision=mapped.revision, words=words, available_layers=available
        )
        missing = entry.missing_layers(list(mapped.layers))
        with writing(entry, manifest, {n: (words, mapped.layers[n].shape[1]) for n in missing}) as writer:
            for layer in missing:
                for start in range(0, words, _BLOCK_ROWS):
                    block: np.ndarray = mapped.layers[layer][start : start + _BLOCK_ROWS]
                    if block.dtype == _BFLOAT16:
                        block = (block["bits"].astype(np.uint32) << 16).view(np.float32)
                    writer.write(layer, start, block)
            writer.finish(mapped.row_of_word)

    return read_or_fill(entry, settings.layers, settings.model, fill, progress)


def _not_floats(path: Path, found: str) -> DimprobeError:
    return DimprobeError(f"{path} holds {found} values. Save the vectors as float32.", field="model")
