"""One entry of the vector cache: one text, one model revision, one way of embedding.

    vectors/KEY/entry.json          the manifest
    vectors/KEY/rows.npy            each word's row
    vectors/KEY/layer-12.npy        a finished layer, (rows, width) float32
    vectors/KEY/layer-7.partial     the same, still being written

Writers and eviction hold the entry's lock. Readers take none: a layer gets its name only when it is
whole, and a mapped file outlives its deletion.
"""

import hashlib
import json
import os
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
from filelock import FileLock
from pydantic import BaseModel, ValidationError

from probing.encoders.encoder import Embedding, LayerRequest, Sentences, resolve_layers
from probing.io.disk import digest_of, replacing, waiting_for
from probing.io.environment import cache_folder
from probing.progress import Progress

# Part of every key. Raise it when the files or the vectors that a request gives would change.
FORMAT_VERSION: Literal[1] = 1


class Manifest(BaseModel):
    format_version: Literal[1] = FORMAT_VERSION
    model: str
    revision: str
    words: int
    available_layers: list[int] = []
    """Every layer that the model has, stored or not."""
    missing_reason: str = "no vector"
    notes: list[str] = []
    layer_notes: dict[int, str] = {}
    sentences_done: dict[int, int] = {}
    """For each unfinished layer, how many sentences from the start are safely on disk."""


def vectors_folder() -> Path:
    return cache_folder() / "vectors"


@dataclass(frozen=True)
class Entry:
    folder: Path

    @classmethod
    def of(cls, sentences: Sentences, revision: str, **recipe: str | int | None) -> Self:
        """The entry for this text and model. `recipe` is whatever else changes the vectors."""
        text = hashlib.sha256()
        for sentence in sentences:
            text.update(json.dumps(list(sentence)).encode())
        key = digest_of([FORMAT_VERSION, text.hexdigest(), revision, recipe])
        return cls(vectors_folder() / key[:32])

    @property
    def manifest_file(self) -> Path:
        return self.folder / "entry.json"

    @property
    def rows_file(self) -> Path:
        return self.folder / "rows.npy"

    def layer_file(self, layer: int) -> Path:
        return self.folder / f"layer-{layer}.npy"

    def partial_file(self, layer: int) -> Path:
        return self.folder / f"layer-{layer}.partial"

    def manifest(self) -> Manifest | None:
        try:
            return Manifest.model_validate_json(self.manifest_file.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def save_manifest(self, manifest: Manifest) -> None:
        with replacing(self.manifest_file) as draft:
            draft.write_text(manifest.model_dump_json(indent=1), encoding="utf-8")

    def missing_layers(self, layers: list[int]) -> list[int]:
        if self.manifest() is None or map_array(self.rows_file) is None:
            return layers
        return [layer for layer in layers if map_array(self.layer_file(layer)) is None]

    def read(self, request: LayerRequest, model: str) -> Embedding | None:
        """The stored vectors, or None unless every layer asked for is there."""
        manifest = self.manifest()
        if manifest is None:
            return None
        layers = {}
        for layer in resolve_layers(request, manifest.available_layers, model):
            if (vectors := map_array(self.layer_file(layer))) is None:
                return None
            layers[layer] = vectors
        rows, manifest = map_array(self.rows_file), self.manifest()  # Again: notes are written last.
        if rows is None or manifest is None:
            return None
        self.mark_used()
        notes = [*manifest.notes, *(manifest.layer_notes[n] for n in layers if n in manifest.layer_notes)]
        return Embedding(layers, np.array(rows), manifest.revision, manifest.missing_reason, tuple(notes))

    def mark_used(self) -> None:
        with suppress(OSError):  # The cache may be read-only, or the entry just evicted.
            os.utime(self.manifest_file)

    def lock(self) -> FileLock:
        # Outside the folder, so that evicting an entry does not take the lock from those who wait.
        return FileLock(self.folder.parent / "locks" / f"{self.folder.name}.lock")

    def locked(self, progress: Progress) -> AbstractContextManager[None]:
        return waiting_for(self.lock(), "waiting for another worker's vectors", progress)


def map_array(path: Path) -> np.ndarray | None:
    """A stored array, or None where it is absent or cut short, so that it is made again."""
    try:
        return np.load(path, mmap_mode="r")
    except (FileNotFoundError, ValueError, EOFError):
        return None
