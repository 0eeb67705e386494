"""The vector cache: an entry for each dataset and encoder, filled as the vectors arrive, listed and pruned.

    vectors/KEY/entry.json        the manifest
    vectors/KEY/rows.npy          each span's row
    vectors/KEY/layer-12.npy      a finished layer, (rows, width)
    vectors/KEY/layer-12.npz      the same for an SAE's features, sparse
    vectors/KEY/layer-7.partial   a layer that is still being written

Writers and eviction hold the entry's lock. Readers take none: a layer gets its name only when it is whole, and a
mapped file outlives its deletion.
"""

import math
import os
import shutil
import time
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self, TypeVar

import numpy as np
import scipy.sparse
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from probing.data.inputs import Inputs
from probing.devices import chunks, in_threads
from probing.encoders.encoder import Coverage, Encoder, Site, Store, Vectors, reading
from probing.errors import DimprobeError
from probing.io.disk import Environment, cache_folder, digest_of, replacing, waiting_for
from probing.io.downloads import Download
from probing.progress import Progress, no_progress

# Part of every key. Raise it when the files or the vectors that a request gives would change.
FORMAT_VERSION: Literal[1] = 1


class Manifest(BaseModel):
    format_version: Literal[1] = FORMAT_VERSION
    model: str
    revision: str
    words: int
    missing_reason: str = "no vector"
    notes: list[str] = []
    layer_notes: dict[int, str] = {}
    explained_variance: float | None = None
    device: str = "cpu"
    texts_done: dict[int, int] = {}
    """For each unfinished layer, how many texts from the start are safely on disk."""


def vectors_folder() -> Path:
    return cache_folder() / "vectors"


@dataclass(frozen=True)
class Entry:
    folder: Path

    @classmethod
    def of(cls, encoder: Encoder, spans: Inputs, sites: Sequence[Site]) -> Self:
        """The entry for these sites.

        The layers of a whole site share one, while an SAE or a set of columns has its own.
        """
        saes = [[site.sae.revision, site.layer, site.sae.context_size] for site in sites if site.sae]
        columns = [[site.layer, site.columns] for site in sites if site.columns]
        where = [sites[0].component, saes if saes else columns or None]
        return cls(
            vectors_folder() / digest_of([FORMAT_VERSION, spans.digest, encoder.identity(), where])[:32]
        )

    @property
    def manifest_file(self) -> Path:
        return self.folder / "entry.json"

    @property
    def rows_file(self) -> Path:
        return self.folder / "rows.npy"

    def layer_file(self, site: Site) -> Path:
        return self.folder / f"layer-{site.layer}.{'npz' if site.sae else 'npy'}"

    def partial_file(self, site: Site) -> Path:
        return self.folder / f"layer-{site.layer}.partial"

    def manifest(self) -> Manifest | None:
        try:
            return Manifest.model_validate_json(self.manifest_file.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def save_manifest(self, manifest: Manifest) -> None:
        with replacing(self.manifest_file) as draft:
            draft.write_text(manifest.model_dump_json(indent=1), encoding="utf-8")

    def layers(self, suffix: str) -> list[int]:
        return sorted(int(file.stem.removeprefix("layer-")) for file in self.folder.glob(f"layer-*{suffix}"))

    def missing(self, sites: Sequence[Site]) -> list[Site]:
        whole = self.manifest() is not None and map_array(self.rows_file) is not None
        return [site for site in sites if not whole or map_array(self.layer_file(site)) is None]

    def read(self, sites: Sequence[Site]) -> Vectors | None:
        """The stored vectors, or None unless every site is there."""
        at = {site: array for site in sites if (array := map_array(self.layer_file(site))) is not None}
        # These are read after the layers, because they are written before them.
        rows, manifest = map_array(self.rows_file), self.manifest()
        if len(at) < len(sites) or rows is None or manifest is None:
            return None
        with suppress(OSError):  # The cache may be read-only, or the entry just evicted.
            self._mark_used()
        return Vectors(
            at,
            Coverage(
                np.array(rows),
                manifest.missing_reason,
                manifest.notes,
                manifest.layer_notes,
                manifest.explained_variance,
                manifest.device,
            ),
        )

    def _mark_used(self) -> None:
        """Stamp this entry as later than every other, since two uses can fall within one tick of the file system's
        clock.
        """
        latest = max(
            file.stat().st_mtime_ns for file in self.folder.parent.glob(f"*/{self.manifest_file.name}")
        )
        os.utime(self.manifest_file, ns=(max(time.time_ns(), latest + 1000),) * 2)

    def remove(self) -> bool:
        """Delete the entry. Returns False if it is being written, or is gone already."""
        try:
            with self.lock().acquire(blocking=False):
                shutil.rmtree(self.folder)
        except (Timeout, FileNotFoundError):
            return False
        return True

    def lock(self) -> FileLock:
        # The lock is outside the entry's folder, so that evicting the entry does not delete it under those who wait.
        return FileLock(self.folder.parent / "locks" / f"{self.folder.name}.lock")


def map_array(path: Path) -> Any:
    """A stored array, or None where it is absent or cut short, so that it is made again."""
    try:
        return scipy.sparse.load_npz(path) if path.suffix == ".npz" else np.load(path, mmap_mode="r")
    except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile):
        return None


# Left free for the job table, MLflow and the results.
_DISK_RESERVE_BYTES = 256 * 10**6


@dataclass(frozen=True)
class CachedVectors:
    """What `dimprobe cache` shows of an entry."""

    key: str
    model: str
    revision: str
    words: int
    layers: list[int]
    unfinished_layers: list[int]
    size: int
    """In bytes."""
    last_used: datetime

    def remove(self) -> bool:
        return Entry(vectors_folder() / self.key).remove()


Kept = TypeVar("Kept", CachedVectors, Download)


def size_limit() -> int:
    """The most bytes of vectors to keep."""
    return int(Environment().cache_limit_gb * 10**9)


def list_entries() -> list[CachedVectors]:
    """Every entry, the most recently used first."""
    entries = []
    for folder in vectors_folder().glob("[0-9a-f]" * 32):
        with suppress(FileNotFoundError):  # Another process evicted it meanwhile.
            entries.append(_describe(Entry(folder)))
    return [entry for _, entry in sorted(entries, key=lambda pair: pair[0], reverse=True)]


def prune(*, keep_bytes: int = 0, unused_for_days: float = 0) -> list[CachedVectors]:
    return remove_oldest(list_entries(), keep_bytes, unused_for_days)


def remove_oldest(entries: Sequence[Kept], keep_bytes: int, unused_for_days: float) -> list[Kept]:
    """Remove entries from the end of the list until at most `keep_bytes` remain, and return them.

    Entries that are being written stay, and so do those used in the last `unused_for_days`.
    """
    excess = sum(entry.size for entry in entries) - keep_bytes
    cutoff = time.time() - unused_for_days * 86_400 if unused_for_days else math.inf
    removed = []
    for entry in reversed(entries):
        if excess <= 0 or entry.last_used.timestamp() > cutoff:
            break
        if entry.remove():
            removed.append(entry)
            excess -= entry.size
    return removed


def make_room(entry: Entry, needed: int) -> None:
    """Evict until `needed` more bytes of a locked entry fit under the limit and on the disk."""
    sizes = {cached.key: cached.size for cached in list_entries()}
    total, own, limit = sum(sizes.values()), sizes.get(entry.folder.name, 0), size_limit()
    if own + needed > limit:
        raise DimprobeError(
            f"These vectors take {_gigabytes(own + needed)}, and the cache's limit is {_gigabytes(limit)}. "
            "Ask for fewer layers, or raise DIMPROBE_CACHE_LIMIT_GB.",
            field="layers",
        )
    shortfall = needed - _free_bytes()
    if shortfall <= total - own:  # Otherwise no eviction would help, so nothing is thrown away.
        prune(keep_bytes=min(limit - needed, total - shortfall))
    if needed > (free := _free_bytes()):
        raise DimprobeError(
            f"These vectors need {_gigabytes(needed)}, and the disk of {vectors_folder()} has "
            f"{_gigabytes(max(free, 0))} to spare. Ask for fewer layers, free some space, or set "
            "DIMPROBE_CACHE to a folder on a larger disk.",
            field="layers",
        )


def _describe(entry: Entry) -> tuple[int, CachedVectors]:
    """The entry's description, and its last use in nanoseconds, since a datetime would round two uses to one."""
    manifest = entry.manifest()
    files = {path: path.stat() for path in entry.folder.iterdir()}
    used = files.get(entry.manifest_file) or entry.folder.stat()
    return used.st_mtime_ns, CachedVectors(
        key=entry.folder.name,
        model=manifest.model if manifest else "(unreadable)",
        revision=manifest.revision if manifest else "",
        words=manifest.words if manifest else 0,
        layers=entry.layers(".np[yz]"),
        unfinished_layers=entry.layers(".partial"),
        size=sum(status.st_size for status in files.values()),
        last_used=datetime.fromtimestamp(used.st_mtime, UTC),
    )


def _free_bytes() -> int:
    return shutil.disk_usage(vectors_folder()).free - _DISK_RESERVE_BYTES


def _gigabytes(size: int) -> str:
    return f"{size / 10**9:.3g} GB"


# The size of NumPy's header for any matrix. It is padded, so that the shape can be rewritten in place.
_HEADER_BYTES = 128


def cached_vectors(
    encoder: Encoder,
    spans: Inputs,
    sites: Sequence[Site],
    progress: Progress = no_progress,
    wider: Vectors | None = None,
) -> Vectors:
    """The vectors at these sites, from the cache or computed into it. Other processes that want the same ones wait.

    The sites differ only in their layer. If `wider` vectors of the same spans are given, the columns are copied from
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
        """Reserve the disk space before any work is done, and return how many texts are stored already."""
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
