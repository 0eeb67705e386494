"""What a tagger knows apart from its weights: its vocabulary, and `tagger.json`. It loads no torch."""

import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, FiniteFloat, StringConstraints, ValidationError, model_validator

from probing.data.languages import language_code
from probing.encoders.naming import parse_source
from probing.errors import DimprobeError
from probing.io.disk import write_record
from probing.schema.fields import Count, Record
from probing.schema.tagger_jobs import TaggerDesign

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
        """The vocabulary of all the languages in `training`."""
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


_ENCODER_FOLDER = "encoder"
CARD_FILE = "tagger.json"
WEIGHTS_FILE = "model.safetensors"

Calibration = dict[str, tuple[FiniteFloat, FiniteFloat]]
"""For each `Category=Value`, the slope and the offset of its Platt scaling."""


class FrozenModel(Record):
    """The vectors that a tagger with a frozen encoder was trained on."""

    revision: str
    """The model's commit, or a hash of its files."""
    layer: int
    width: Count
    start_token: bool = False
    """False in taggers from before decoders were given one."""


class Blueprint(Record):
    """All that it takes to build a tagger, ready for its weights."""

    design: TaggerDesign
    vocabulary: Vocabulary
    frozen: FrozenModel | None = None

    @model_validator(mode="after")
    def _check_encoder(self) -> Self:
        if (self.frozen is None) != (self.design.encoder is None):
            raise ValueError("a frozen encoder needs both `design.encoder` and `frozen`")
        return self


class TaggerCard(Blueprint):
    """`tagger.json`."""

    format_version: Literal[1, 2] = 2
    weights_sha256: str
    encoder_enclosed: bool = False
    """Whether the frozen encoder is read from a copy in the tagger's own folder."""
    calibration: Calibration | None = None
    """Format 1 has none."""

    @model_validator(mode="after")
    def _check_calibration(self) -> Self:
        labels = {
            f"{name}={value}" for name, values in self.vocabulary.categories.items() for value in values
        }
        if self.calibration is not None and (missing := labels - set(self.calibration)):
            raise ValueError(f"the calibration lacks {min(missing)}")
        return self


def read_card(folder: Path, *, field: str = "tagger") -> TaggerCard:
    """Read `tagger.json`. Errors name `field`, the request's field that gave the folder."""
    path = folder / CARD_FILE
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        remedy = "Name the folder that `dimprobe tagger train --out` wrote."
        raise DimprobeError(
            f"No trained tagger at {folder}: it has no {CARD_FILE}. {remedy}", field=field
        ) from None
    except OSError as error:
        raise damaged(path, f"it cannot be read ({error.strerror})", field) from None
    except (ValueError, RecursionError):
        raise damaged(path, "it is not JSON", field) from None

    version = document.get("format_version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > TaggerCard.model_fields["format_version"].default:
        raise DimprobeError(
            f"{path} has format version {version}, which a newer dimprobe wrote. Upgrade dimprobe to use it.",
            field=field,
        )
    try:
        card = TaggerCard.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "the top level"
        raise damaged(path, f"{place}: {fault['msg']}", field) from None
    if not card.encoder_enclosed or card.design.encoder is None:
        return card
    source = parse_source(card.design.encoder)
    copy = folder.absolute() / _ENCODER_FOLDER / Path(source.name).name
    encoder = f"tagger:{copy}" if source.kind == "tagger" else str(copy)
    return card.model_copy(update={"design": card.design.model_copy(update={"encoder": encoder})})


def enclose_encoder(folder: Path) -> None:
    """Copy a tagger's frozen encoder into its own folder, for when the original will be deleted."""
    card = read_card(folder)
    original = parse_source(card.design.encoder).path if card.design.encoder else None
    if original:
        (folder / _ENCODER_FOLDER).mkdir()
        copy = shutil.copytree if original.is_dir() else shutil.copyfile
        copy(original, folder / _ENCODER_FOLDER / original.name)
        write_record(folder / CARD_FILE, card.model_copy(update={"encoder_enclosed": True}))


def damaged(path: Path, reason: str, field: str) -> DimprobeError:
    return DimprobeError(
        f"The tagger's file {path} is damaged: {reason}. Copy the tagger's folder again, or train it again.",
        field=field,
    )
