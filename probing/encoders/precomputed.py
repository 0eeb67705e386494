"""Precomputed vectors: .npy and safetensors files, which are memory-mapped, and NeuroX's, which are cached.

NeuroX's sentences and words are matched by position, since its stored tokens keep their sub-token marks.
"""

import json
import re
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import count, zip_longest
from pathlib import Path

import h5py
import numpy as np
from safetensors import SafetensorError, safe_open

from probing.data.inputs import Spans
from probing.encoders.encoder import Coverage, FileEncoder, Site, Store, Vectors, check_finite, reading
from probing.errors import DimprobeError
from probing.io.disk import file_digest
from probing.progress import Progress

WORD_ORDER = (
    "There must be one vector for each example, in the order of the files (train, dev, test) and of their rows, as "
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


@dataclass(frozen=True)
class ArrayFile(FileEncoder):
    reads_text = False

    @cached_property
    def _mapped(self) -> dict[int, np.ndarray]:
        with reading(self.name):
            return _map_npy(self.path) if self.path.suffix.lower() == ".npy" else _map_safetensors(self.path)

    @property
    def layers(self) -> list[int]:
        return sorted(self._mapped)

    def check_unchanged(self) -> None:
        """The file is mapped into memory, so a write to it would change the vectors under a running probe."""
        with reading(self.name):
            if self.revision != file_digest(self.path):
                raise DimprobeError(
                    f"{self.path} changed while it was being probed. Run again, and leave it alone meanwhile.",
                    field="model",
                )

    def encode(self, spans: Spans, sites: Sequence[Site], store: Store, progress: Progress) -> Vectors:
        self.check_unchanged()
        at = {site: self._mapped[site.layer] for site in sites}
        for array in at.values():
            if len(array) != len(spans):
                raise DimprobeError(
                    f"{self.path} has {len(array):,} vectors, and the treebank has {len(spans):,} words. "
                    f"{WORD_ORDER} The shape is (words, width) or (layers, words, width).",
                    field="model",
                )
        # Only types that NumPy or torch cannot compute with are copied.
        copying = any(array.dtype == _BFLOAT16 or not array.dtype.isnative for array in self._mapped.values())
        if copying:
            store.open({site: array.shape for site, array in at.items()})
        for done, (site, array) in enumerate(at.items(), 1):
            for start in range(0, len(array), _BLOCK_ROWS):
                block: np.ndarray = array[start : start + _BLOCK_ROWS]
                if block.dtype == _BFLOAT16:
                    block = (block["bits"].astype(np.uint32) << 16).view(np.float32)
                remedy = "Compute the vectors again, in float32."
                check_finite(block, range(start, len(spans)), self.name, site, spans, remedy)
                if copying:
                    store.write(site, start, block)
            progress("reading vectors", done, len(at))
        coverage = Coverage(np.arange(len(spans)))
        return store.finish(coverage) if copying else Vectors(at, coverage)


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


def _not_floats(path: Path, found: str) -> DimprobeError:
    return DimprobeError(f"{path} holds {found} values. Save the vectors as float32.", field="model")


SentenceVectors = Mapping[int, np.ndarray]
"""One sentence: (words, width) for each layer."""

_MAX_SENTENCE_BYTES = 2**31


@dataclass(frozen=True)
class NeuroxFile(FileEncoder):
    reads_text = False

    def _sentences(self) -> Generator[SentenceVectors]:
        return (_read_json_lines if self.path.suffix.lower() in (".json", ".jsonl") else _read_hdf5)(
            self.path
        )

    @cached_property
    def _first(self) -> SentenceVectors:
        with reading(self.name), closing(self._sentences()) as stored:
            if first := next(stored, None):
                return first
        raise _not_neurox(self.path, "it holds no first sentence")

    @property
    def layers(self) -> list[int]:
        return sorted(self._first)

    def encode(self, spans: Spans, sites: Sequence[Site], store: Store, progress: Progress) -> Vectors:
        store.open({site: (len(spans), self._first[site.layer].shape[1]) for site in sites})
        with closing(self._sentences()) as stored:
            for number, (words, activations) in enumerate(zip_longest(spans.by_text(), stored)):
                if words is None or activations is None:
                    held = number + (activations is not None) + sum(1 for _ in stored)
                    raise DimprobeError(
                        f"{self.path} has {held:,} sentences, and the treebank has {spans.input_count:,}. {WORD_ORDER}",
                        field="model",
                    )
                _check_shape(activations, self._first, words, number, self.path)
                row = int(spans.starts[number])
                for site in sites:
                    rows = activations[site.layer]
                    check_finite(rows, range(row, len(spans)), self.name, site, spans, "Extract them again.")
                    store.write(site, row, rows)
                progress("reading vectors", row + len(words), len(spans))
        return store.finish(Coverage(np.arange(len(spans))))


def _check_shape(
    activations: SentenceVectors, first: SentenceVectors, words: list[str], number: int, path: Path
) -> None:
    if activations.keys() != first.keys() or any(activations[n].shape[1] != first[n].shape[1] for n in first):
        raise _not_neurox(path, f"sentence {number + 1} has other layers or another width than the first")
    for vectors in activations.values():
        if len(vectors) != len(words):
            raise DimprobeError(
                f"{path} has {len(vectors)} vectors for sentence {number + 1}, and the treebank has {len(words)} "
                f"words there ({' '.join(words[:6])!r}…). {WORD_ORDER} NeuroX cuts long sentences short, and "
                "splits a word that holds a space.",
                field="model",
            )


def _read_hdf5(path: Path) -> Generator[SentenceVectors]:
    try:
        with h5py.File(path, "r") as file:
            for name in map(str, count()):
                if (link := file.get(name, getlink=True)) is None:
                    return
                # HDF5 can point into other files, which no check on this path has seen.
                data = file[name] if isinstance(link, h5py.HardLink) else None
                if not isinstance(data, h5py.Dataset) or data.is_virtual or data.external:
                    raise _not_neurox(path, f"{name!r} is not a dataset stored in the file itself")
                if data.dtype.kind != "f" or data.ndim not in (2, 3) or not data.shape[-1]:
                    raise _not_neurox(path, f"dataset {name!r} is not floats shaped (layers, words, width)")
                if data.nbytes > _MAX_SENTENCE_BYTES:
                    raise _not_neurox(path, f"dataset {name!r} is over 2 GiB, too large for one sentence")
                with np.errstate(over="ignore"):
                    array = data[()].astype(np.float32, copy=False)
                yield dict(enumerate(array)) if array.ndim == 3 else {0: array}
    except OSError as error:
        raise _not_neurox(path, f"HDF5 cannot read it ({error})") from None


def _read_json_lines(path: Path) -> Generator[SentenceVectors]:
    with path.open("rb") as file:
        lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
        for position, (number, line) in enumerate(lines):
            try:
                index, activations = _parse_sentence(line)
            except (ValueError, KeyError, TypeError, RecursionError):
                raise _not_neurox(
                    path,
                    f"line {number} is not a sentence whose 'features' have 'layers' with 'index' and 'values'",
                ) from None
            if index not in (None, position):
                raise _not_neurox(path, f"line {number} has linex_index {index!r} where {position} is due")
            if min(activations) < 0:
                raise _not_neurox(path, f"line {number} counts its layers from the top; number them from 0")
            yield activations


def _parse_sentence(line: bytes) -> tuple[object, SentenceVectors]:
    sentence = json.loads(line)
    rows: dict[int, list[list[float]]] = {}
    for word in sentence["features"]:
        for layer in word["layers"]:
            rows.setdefault(int(layer["index"]), []).append(layer["values"])
    with np.errstate(over="ignore"):
        activations = {layer: np.array(values, dtype=np.float32) for layer, values in rows.items()}
    if not activations or any(vectors.ndim != 2 or not vectors.size for vectors in activations.values()):
        raise ValueError("no vectors")
    return sentence.get("linex_index"), activations


def _not_neurox(path: Path, cause: str) -> DimprobeError:
    return DimprobeError(
        f"{path} is not a NeuroX activation file: {cause}. Extract the activations again, or save them as a "
        ".npy array.",
        field="model",
    )
