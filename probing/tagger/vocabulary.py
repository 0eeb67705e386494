"""Labelled sentences, and the characters, categories and values that a tagger learns from them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, StringConstraints, model_validator

from probing.data.languages import language_code
from probing.errors import DimprobeError
from probing.schema.fields import Record

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

UPOS_CATEGORY = "UPOS"
# Each has a row of weights, which every step of training updates.
_MOST_AFFIXES = 20_000
Bundle = Mapping[str, str]
"""A word's labels, category → value. A category that is absent has no entry."""
# Labels are written into CoNLL-U columns as they are.
Label = Annotated[str, StringConstraints(pattern=r"^[^\t\r\n]+$")]


@dataclass(frozen=True)
class Sentence:
    forms: Sequence[str]
    bundles: Sequence[Bundle] = ()
    vectors: "Callable[[], NDArray[np.float32]] | None" = None
    """Reads a frozen encoder's (words, width) from the cache, with NaN for a word that has no vector."""


@dataclass(frozen=True)
class TaggedWord:
    bundle: Bundle
    confidence: dict[str, float]
    """The probability of each label in the bundle."""


def affixes(form: str) -> list[str]:
    """The word, its first 1 to 3 and last 1 to 5 characters, and its shape. A tab marks the word's edge."""
    word = f"\t{form.lower()}\t"
    ends = [word[:size] for size in range(2, 5)] + [word[-size:] for size in range(2, 7)]
    shape = [
        "capital" if form[:1].isupper() else "small",
        *(["digit"] if any(map(str.isdigit, form)) else []),
    ]
    return list(dict.fromkeys([word, *ends, *shape]))


class Vocabulary(Record):
    """What the rows and columns of a tagger's weights stand for."""

    languages: list[str] = Field(min_length=1)
    """The target comes last."""
    characters: str
    """Character i has entry i + 1. Entry 0 is for every other character."""
    categories: dict[Label, list[Label]] = Field(min_length=1)
    """Value i has number i + 1. Number 0 is "absent"."""
    bundles: list[dict[str, str]] = Field(min_length=1)
    """The combinations seen in training."""
    affixes: list[str] = []
    """Those that a hidden layer reads."""

    @classmethod
    def of(cls, training: Mapping[str, Sequence[Sentence]], *, with_affixes: bool = False) -> Self:
        """Pooled over the languages of `training`."""
        sentences = [sentence for group in training.values() for sentence in group]
        forms = [form for sentence in sentences for form in sentence.forms]
        counts = Counter("".join(forms))
        ends = Counter(affix for form in forms for affix in affixes(form)) if with_affixes else Counter()
        bundles = {tuple(sorted(bundle.items())) for sentence in sentences for bundle in sentence.bundles}
        values = defaultdict(set)
        for bundle in bundles:
            for category, value in bundle:
                values[category].add(value)
        order = sorted(values, key=lambda category: (category != UPOS_CATEGORY, category))
        return cls(
            languages=list(training),
            # A character seen once stays out, so that the entry for unseen characters is trained too.
            characters="".join(sorted(character for character, count in counts.items() if count > 1)),
            categories={category: sorted(values[category]) for category in order},
            bundles=[dict(bundle) for bundle in sorted(bundles)],
            affixes=sorted(affix for affix, _ in ends.most_common(_MOST_AFFIXES)),
        )

    @model_validator(mode="after")
    def _check_bundles(self) -> Self:
        for bundle in self.bundles:
            for category, value in bundle.items():
                if value not in self.categories.get(category, ()):
                    raise ValueError(f"a bundle has {category}={value}, which is not among the values")
        return self

    @property
    def sizes(self) -> list[int]:
        return [len(values) + 1 for values in self.categories.values()]

    def value_numbers(self, bundle: Bundle) -> list[int]:
        """One number for each category."""
        return [
            values.index(bundle[category]) + 1 if category in bundle else 0
            for category, values in self.categories.items()
        ]

    def choose_language(self, language: str | None) -> str:
        """The language asked for, or the target."""
        language = language_code(language, [])
        if language is None:
            return self.languages[-1]
        if language not in self.languages:
            raise DimprobeError(
                f"The tagger does not know the language {language!r}, only: {', '.join(self.languages)}. "
                "Set the language to one of these, or train a tagger with this one as its target.",
                field="language",
            )
        return language
