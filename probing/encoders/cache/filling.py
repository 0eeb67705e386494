"""The cache around any encoder. An entry is filled as the vectors arrive, in a way that survives a kill."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import scipy.sparse
from filelock import FileLock
from numpy.typing import NDArray

from probing.data.inputs import Inputs
from probing.encoders.cache.entry import Entry, Manifest, map_array, vectors_folder
from probing.encoders.cache.space import make_room
from probing.encoders.encoder import Coverage, Encoder, Site, Store, Vectors, reading
from probing.errors import DimprobeError
from probing.io.disk import replacing, waiting_for
from probing.probe.threads import chunks, in_threads
from probing.progress import Progress, no_progress

# What NumPy gives any matrix: it pads the header so that a shape can grow in place.
_HEADER_BYTES = 128


def cached_vectors(
    encoder: Encoder,
    spans: Inputs,
    sites: Sequence[Site],
    progress: Progress = no_progress,
    wider: Vectors | None = None,
) -> Vectors:
    """Of several processes that want the same vectors, one computes those that are missing and the rest wait.

    The sites differ only in their layer. With the `wider` vectors of the same spans, their columns are copied from
    those.
    """
    with reading(encoder.name), ExitStack() as afterwards:
        entry = Entry.of(encoder, spans, sites)
        if stored := entry.read(sites):
            return stored
        if not encoder.is_known():
            afterwards.callback(entry.remove)  # The vectors stay mapped, so they need not fit in memory.
        with (
            waiting_for(entry.lock(), "waiting for another worker's vectors", progress),
            ExitStack() as files,
        ):
            if stored := entry.read(sites):
                return stored
            manifest = entry.manifest() or Manifest(
                model=encoder.name, revision=encoder.revision, words=len(spans)
            )
            store = _EntryStore(entry, manifest, files, sites)
            if wider:
                return _copy_columns(wider, entry.missing(sites), store)
            return encoder.encode(spans, entry.missing(sites), store, progress)


def stored_vectors(encoder: Encoder, spans: Inputs, sites: Sequence[Site]) -> Vectors | None:
    with reading(encoder.name):
        return Entry.of(encoder, spans, sites).read(sites)


def _copy_columns(wider: Vectors, sites: Sequence[Site], store: Store) -> Vectors:
    arrays = {site: wider.at[replace(site, columns=None)] for site in sites}
    shapes = {site: (len(array), len(site.columns or ())) for site, array in arrays.items()}
    store.open(shapes, next(iter(wider.at.values())).dtype.name)

    def copy(site: Site) -> None:
        for chunk in chunks(*arrays[site].shape):
            store.write(site, chunk.start, arrays[site][chunk].take(columns[site], axis=1))

    columns = {site: np.array(site.columns) for site in sites}
    list(in_threads(copy, sites))
    return store.finish(wider.coverage)


class _EntryStore(Store):
    """Writes rows with system calls rather than through a map, so they never count as our memory."""

    def __init__(self, entry: Entry, manifest: Manifest, closer: ExitStack, wanted: Sequence[Site]) -> None:
        self._entry, self._manifest, self._closer, self._wanted = entry, manifest, closer, wanted
        self._files: dict[Site, BinaryIO] = {}

    def open(self, shapes: Mapping[Site, tuple[int, int]], dtype: str = "float32") -> int:
        """Claims the disk space before any work."""
        self._dtype = np.dtype(dtype)
        entry, done = self._entry, self._manifest.texts_done
        sizes = {
            site: _HEADER_BYTES + self._dtype.itemsize * rows * width
            for site, (rows, width) in shapes.items()
            if site.layer not in done or map_array(entry.partial_file(site)) is None
        }
        done.update({site.layer: 0 for site in sizes})
        # One claim at a time, or two workers could both count on the same free space.
        with FileLock(vectors_folder() / "locks" / "space.lock"):
            make_room(entry, sum(sizes.values()))
            entry.save_manifest(self._manifest)
            for site, size in sizes.items():
                with entry.partial_file(site).open("wb") as file:
                    _allocate(file, shapes[site], self._dtype, size)
        self._files = {
            site: self._closer.enter_context(entry.partial_file(site).open("r+b")) for site in shapes
        }
        return min((done[site.layer] for site in shapes), default=0)

    def write(self, site: Site, first_row: int, rows: NDArray[np.floating]) -> None:
        file = self._files[site]
        file.seek(_HEADER_BYTES + self._dtype.itemsize * first_row * rows.shape[1])
        file.write(np.ascontiguousarray(rows, self._dtype).data)

    def checkpoint(self, texts_done: int) -> None:
        self._sync()
        self._manifest.texts_done.update({site.layer: texts_done for site in self._files})
        self._entry.save_manifest(self._manifest)

    def finish(self, coverage: Coverage, sparse: Mapping[Site, Any] | None = None) -> Vectors:
        entry, manifest = self._entry, self._manifest
        self._sync()
        with replacing(entry.rows_file) as draft:
            np.save(draft, coverage.row_of_span)
        manifest.missing_reason, manifest.notes = coverage.missing_reason, list(coverage.notes)
        manifest.layer_notes |= coverage.layer_notes
        manifest.explained_variance, manifest.device = coverage.explained_variance, coverage.device
        for site in self._files:
            del manifest.texts_done[site.layer]
        entry.save_manifest(manifest)
        for site in self._files:
            entry.partial_file(site).replace(entry.layer_file(site))
        for site, matrix in (sparse or {}).items():
            make_room(entry, matrix.data.nbytes + matrix.indices.nbytes)
            with replacing(entry.layer_file(site), alone=True) as draft:
                scipy.sparse.save_npz(draft, matrix, compressed=False)
        if (vectors := entry.read(self._wanted)) is None:
            raise DimprobeError(
                f"Something deleted {entry.folder} while it was being written. Run this again."
            )
        return vectors

    def _sync(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())


def _allocate(file: BinaryIO, shape: tuple[int, int], dtype: np.dtype, size: int) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    file.flush()
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        file.truncate(size)
