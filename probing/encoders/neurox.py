"""NeuroX's activation files, in HDF5 or JSON Lines, copied a sentence at a time into the cache.

Sentences and words are matched by position: the stored tokens keep sub-token marks, so their text cannot be.
"""

import json
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import count, zip_longest
from pathlib import Path

import h5py
import numpy as np

from probing.data.inputs import Spans
from probing.encoders.arrays import WORD_ORDER
from probing.encoders.encoder import Coverage, FileEncoder, Site, Store, Vectors, check_finite, reading
from probing.errors import DimprobeError
from probing.progress import Progress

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
