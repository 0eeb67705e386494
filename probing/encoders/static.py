"""Static vectors: one row for each distinct form, so that the work follows forms and not tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from probing.encoders.cache.entry import Entry, Manifest
from probing.encoders.cache.filling import read_or_fill, writing
from probing.encoders.encoder import NO_VECTOR, Embedding, Sentences, first_bad_row, not_finite
from probing.errors import DimprobeError
from probing.io.disk import file_digest
from probing.progress import Progress
from probing.schema.probe_request import EmbeddingSettings


@dataclass(frozen=True)
class FormVectors:
    vectors: NDArray[np.float32]  # (forms, width)
    known: NDArray[np.bool_]  # (forms,) in the vocabulary
    has_vector: NDArray[np.bool_]  # (forms,) known, or built from character n-grams
    notes: tuple[str, ...] = ()


LookUp = Callable[[Path, list[str], Progress], FormVectors]


def embed_static(
    sentences: Sentences, path: Path, look_up: LookUp, settings: EmbeddingSettings, progress: Progress
) -> Embedding:
    revision = file_digest(path)
    entry = Entry.of(sentences, revision, holds="forms")

    def fill() -> None:
        numbers = {form: number for number, form in enumerate(dict.fromkeys(chain.from_iterable(sentences)))}
        form_of_word = np.fromiter(map(numbers.__getitem__, chain.from_iterable(sentences)), np.int64)
        found = look_up(path, list(numbers), progress)
        if not found.has_vector.any():
            raise DimprobeError(
                f"{settings.model} has a vector for none of the treebank's {len(numbers):,} forms. Check "
                "that it is for this language, and in UTF-8.",
                field="model",
            )
        if (form := first_bad_row(found.vectors)) is not None:
            word = int(np.argmax(form_of_word == form))
            raise not_finite(settings.model, 0, sentences, word, "Correct the file.")
        manifest = Manifest(
            model=settings.model,
            revision=revision,
            words=len(form_of_word),
            available_layers=[0],
            missing_reason="not in the vectors' vocabulary",
            notes=[*found.notes, *_unknown_words(found, np.bincount(form_of_word))],
        )
        with writing(entry, manifest, {0: (len(numbers), found.vectors.shape[1])}) as writer:
            writer.write(0, 0, found.vectors)
            writer.finish(np.where(found.has_vector[form_of_word], form_of_word, NO_VECTOR))

    return read_or_fill(entry, settings.layers, settings.model, fill, progress)


def _unknown_words(found: FormVectors, frequency: np.ndarray) -> list[str]:
    fates = {
        "given vectors from their character n-grams": ~found.known & found.has_vector,
        "left out": ~found.has_vector,
    }
    return [
        f"Words outside the vectors' vocabulary, {fate}: {frequency[forms].sum():,} of {frequency.sum():,} "
        f"({forms.sum():,} of {len(forms):,} forms)."
        for fate, forms in fates.items()
        if forms.any()
    ]
