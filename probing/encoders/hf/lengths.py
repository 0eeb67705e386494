"""Which sentences do not fit a model."""

import numpy as np
from numpy.typing import NDArray

from probing.encoders.cache.entry import Entry, Manifest, map_array
from probing.encoders.encoder import Sentences, file_errors_explained
from probing.encoders.hf.checkpoint import Checkpoint, find_checkpoint
from probing.encoders.naming import parse_source
from probing.io.disk import replacing
from probing.progress import no_progress


def too_long(sentences: Sentences, model: str, revision: str | None) -> NDArray[np.bool_]:
    """For each sentence, whether it exceeds the model's input with its special tokens. Needs no weights."""
    source = parse_source(model)
    if source.kind != "transformer":
        return np.zeros(len(sentences), dtype=bool)
    with file_errors_explained(model):
        return _measure(sentences, find_checkpoint(source, revision))


def _measure(sentences: Sentences, checkpoint: Checkpoint) -> NDArray[np.bool_]:
    entry = Entry.of(sentences, checkpoint.revision, holds="lengths")
    path = entry.folder / "too-long.npy"
    if (stored := map_array(path)) is not None:
        entry.mark_used()
        return np.array(stored)

    from probing.encoders.hf.models import load_architecture

    flags = np.array(load_architecture(checkpoint).tokenizer.too_long(sentences, {}), dtype=bool)
    words = sum(map(len, sentences))
    with entry.locked(no_progress):
        entry.save_manifest(
            Manifest(model=f"{checkpoint.name} (lengths)", revision=checkpoint.revision, words=words)
        )
        with replacing(path) as file:
            np.save(file, flags)
    return flags
