"""What a file of static vectors holds for a list of forms."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class FormVectors:
    vectors: NDArray[np.float32]  # (forms, width)
    known: NDArray[np.bool_]  # (forms,) in the vocabulary
    has_vector: NDArray[np.bool_]  # (forms,) known, or built from character n-grams
    notes: tuple[str, ...] = ()
