"""Static vectors: one row for each distinct form, so that the work follows forms and not tokens."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from probing.data.dataset import Spans
from probing.encoders.encoder import (
    NO_VECTOR,
    Coverage,
    FileEncoder,
    Site,
    Store,
    Vectors,
    first_bad_row,
    not_finite,
)
from probing.errors import DimprobeError
from probing.progress import Progress


@dataclass(frozen=True)
class FormVectors:
    vectors: NDArray[np.float32]  # (forms, width)
    known: NDArray[np.bool_]  # (forms,) in the vocabulary
    has_vector: NDArray[np.bool_]  # (forms,) known, or built from character n-grams
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class StaticVectors(FileEncoder):
    @abstractmethod
    def look_up(self, forms: list[str], progress: Progress) -> FormVectors: ...

    @property
    def layers(self) -> list[int]:
        return [0]

    def encode(self, spans: Spans, sites: Sequence[Site], store: Store, progress: Progress) -> Vectors:
        numbers = {form: number for number, form in enumerate(dict.fromkeys(spans.forms))}
        form_of_span = np.fromiter(map(numbers.__getitem__, spans.forms), np.int64)
        found = self.look_up(list(numbers), progress)
        if not found.has_vector.any():
            raise DimprobeError(
                f"{self.name} has a vector for none of the text's {len(numbers):,} forms. Check that it is for "
                "this language, and in UTF-8.",
                field="model",
            )
        (site,) = sites
        if (form := first_bad_row(found.vectors)) is not None:
            raise not_finite(
                self.name, site, spans, int(np.argmax(form_of_span == form)), "Correct the file."
            )
        store.open({site: (len(numbers), found.vectors.shape[1])})
        store.write(site, 0, found.vectors)
        rows = np.where(found.has_vector[form_of_span], form_of_span, NO_VECTOR)
        notes = [*found.notes, *_unknown_words(found, np.bincount(form_of_span))]
        return store.finish(Coverage(rows, "not in the vectors' vocabulary", notes))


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
