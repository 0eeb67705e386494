"""Reading and writing `tagger.json`. Light: no torch, so the API can check a request against it."""

import json
import shutil
from pathlib import Path
from typing import Literal, Self

from pydantic import FiniteFloat, ValidationError, model_validator

from probing.encoders.naming import parse_source
from probing.errors import DimprobeError
from probing.io.disk import write_record
from probing.schema.fields import Count, Record
from probing.schema.tagger_jobs import TaggerDesign
from probing.tagger.vocabulary import Vocabulary

_ENCODER_FOLDER = "encoder"
CARD_FILE = "tagger.json"
WEIGHTS_FILE = "model.safetensors"

Calibration = dict[str, tuple[FiniteFloat, FiniteFloat]]
"""For each `Category=Value`, the slope and offset from the log-odds of its probability to its confidence's."""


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
    """`field` is the request field that named the folder."""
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
    """Copy the file or folder of a tagger's frozen encoder in beside it, for when the original will go."""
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
