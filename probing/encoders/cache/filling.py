"""Filling a cache entry as the vectors arrive, in a way that survives a kill."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from probing.encoders.cache.entry import Entry, Manifest, map_array, vectors_folder
from probing.encoders.cache.space import make_room
from probing.encoders.encoder import Embedding, LayerRequest
from probing.errors import DimprobeError
from probing.io.disk import replacing
from probing.progress import Progress

# What NumPy gives any matrix: it pads the header so that a shape can grow in place.
_HEADER_BYTES = 128


def read_or_fill(
    entry: Entry, request: LayerRequest, model: str, fill: Callable[[], None], progress: Progress
) -> Embedding:
    """The entry's vectors. Of several processes that want them, one calls `fill` and the rest wait."""
    if stored := entry.read(request, model):
        return stored
    with entry.locked(progress):
        if stored := entry.read(request, model):
            return stored
        fill()
        stored = entry.read(request, model)
    if stored is None:
        raise DimprobeError(f"Something deleted {entry.folder} while it was being written. Run this again.")
    return stored


class LayerWriter:
    """Writes rows with system calls rather than through a map, so they never count as our memory."""

    def __init__(self, entry: Entry, manifest: Manifest, files: dict[int, BinaryIO]) -> None:
        self.manifest = manifest
        self._entry = entry
        self._files = files

    @property
    def layers(self) -> list[int]:
        return list(self._files)

    @property
    def sentences_done(self) -> int:
        """Where an earlier attempt left off."""
        return min(self.manifest.sentences_done[layer] for layer in self._files)

    def write(self, layer: int, first_row: int, vectors: NDArray[np.floating]) -> None:
        file = self._files[layer]
        file.seek(_HEADER_BYTES + 4 * first_row * vectors.shape[1])
        file.write(np.ascontiguousarray(vectors, dtype="<f4").data)

    def checkpoint(self, sentences_done: int) -> None:
        self._sync()
        self.manifest.sentences_done.update(dict.fromkeys(self._files, sentences_done))
        self._entry.save_manifest(self.manifest)

    def finish(self, row_of_word: NDArray[np.int64]) -> None:
        self._sync()
        with replacing(self._entry.rows_file) as draft:
            np.save(draft, row_of_word)
        for layer in self._files:
            del self.manifest.sentences_done[layer]
        self._entry.save_manifest(self.manifest)
        for layer in self._files:
            self._entry.partial_file(layer).replace(self._entry.layer_file(layer))

    def _sync(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def writing(entry: Entry, manifest: Manifest, shapes: dict[int, tuple[int, int]]) -> Iterator[LayerWriter]:
    """Open layers of these shapes in a locked entry, with their disk space claimed before any work."""
    manifest = entry.manifest() or manifest
    sizes = {layer: _HEADER_BYTES + 4 * rows * width for layer, (rows, width) in shapes.items()}
    new = [
        layer
        for layer in shapes
        if layer not in manifest.sentences_done or map_array(entry.partial_file(layer)) is None
    ]
    manifest.sentences_done.update(dict.fromkeys(new, 0))
    # One claim at a time, or two workers could both count on the same free space.
    with FileLock(vectors_folder() / "locks" / "space.lock"):
        make_room(entry, sum(sizes[layer] for layer in new))
        entry.save_manifest(manifest)
        for layer in new:
            with entry.partial_file(layer).open("wb") as file:
                _allocate(file, shapes[layer], sizes[layer])
    with ExitStack() as stack:
        files: dict[int, BinaryIO] = {
            layer: stack.enter_context(entry.partial_file(layer).open("r+b")) for layer in shapes
        }
        yield LayerWriter(entry, manifest, files)


def _allocate(file: BinaryIO, shape: tuple[int, int], size: int) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    file.flush()
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        file.truncate(size)
