"""One entry of the vector cache: one text, and one encoder's identity.

    vectors/KEY/entry.json          the manifest
    vectors/KEY/rows.npy            each span's row
    vectors/KEY/layer-12.npy        a finished layer, (rows, width)
    vectors/KEY/layer-12.npz        the same, of an SAE's features, sparse
    vectors/KEY/layer-7.partial     the same, still being written

Writers and eviction hold the entry's lock. Readers take none: a layer gets its name only when it is
whole, and a mapped file outlives its deletion.
"""

import os
import shutil
import time
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import scipy.sparse
from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from probing.data.inputs import Inputs
from probing.encoders.encoder import Coverage, Encoder, Site, Vectors
from probing.io.disk import digest_of, replacing
from probing.io.environment import cache_folder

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
        """Whole sites share an entry with their other layers. SAEs and chosen columns have one to themselves."""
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
        rows, manifest = map_array(self.rows_file), self.manifest()  # After those: they are written before.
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
        """Later than every other entry, since two uses can fall within one tick of the file system's clock."""
        latest = max(
            file.stat().st_mtime_ns for file in self.folder.parent.glob(f"*/{self.manifest_file.name}")
        )
        os.utime(self.manifest_file, ns=(max(time.time_ns(), latest + 1000),) * 2)

    def remove(self) -> bool:
        """False if it is being written, or is gone already."""
        try:
            with self.lock().acquire(blocking=False):
                shutil.rmtree(self.folder)
        except (Timeout, FileNotFoundError):
            return False
        return True

    def lock(self) -> FileLock:
        # Outside the folder, so that evicting an entry does not take the lock from those who wait.
        return FileLock(self.folder.parent / "locks" / f"{self.folder.name}.lock")


def map_array(path: Path) -> Any:
    """A stored array, or None where it is absent or cut short, so that it is made again."""
    try:
        return scipy.sparse.load_npz(path) if path.suffix == ".npz" else np.load(path, mmap_mode="r")
    except (FileNotFoundError, ValueError, EOFError, zipfile.BadZipFile):
        return None
