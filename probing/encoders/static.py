"""Static vectors: one row for each distinct form, so that the work follows forms and not tokens."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from probing.data.inputs import Spans
from probing.data.new_text import spans_of_texts
from probing.encoders.encoder import NO_VECTOR, Coverage, FileEncoder, Site, Store, Vectors, check_finite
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
        found = (self.look_up if spans.written is None else self._mean_of_words)(list(numbers), progress)
        if not found.has_vector.any():
            raise DimprobeError(
                f"{self.name} has a vector for none of the text's {len(numbers):,} forms. Check that it is for "
                "this language, and in UTF-8.",
                field="model",
            )
        (site,) = sites
        first_spans = np.unique(form_of_span, return_index=True)[1]
        check_finite(found.vectors, first_spans, self.name, site, spans, "Correct the file.")
        store.open({site: (len(numbers), found.vectors.shape[1])})
        store.write(site, 0, found.vectors)
        rows = np.where(found.has_vector[form_of_span], form_of_span, NO_VECTOR)
        notes = [
            *found.notes,
            *(_unknown_words(found, np.bincount(form_of_span)) if spans.written is None else []),
        ]
        return store.finish(Coverage(rows, "not in the vectors' vocabulary", notes))

    def _mean_of_words(self, phrases: list[str], progress: Progress) -> FormVectors:
        """Over those of each phrase's words that have a vector."""
        words = spans_of_texts(phrases)
        forms, form_of_word = np.unique(np.array(words.forms, object), return_inverse=True)
        found = self.look_up(forms.tolist(), progress)
        counts = csr_array(
            (found.has_vector[form_of_word].astype(np.float32), form_of_word, words.starts),
            (len(phrases), len(forms)),
        )
        sizes = counts.sum(axis=1)
        notes = (*found.notes, *_unknown_words(found, np.bincount(form_of_word, minlength=len(forms))))
        return FormVectors(counts @ found.vectors / sizes.clip(min=1)[:, None], sizes > 0, sizes > 0, notes)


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
