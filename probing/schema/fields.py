"""What all requests and results are made of, and how a request is validated."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import to_jsonable_python

from probing.errors import REPLACED, DimprobeError
from probing.schema import migrations

_MOST_FAULTS = 10
_PRINTABLE = r"^[^\x00-\x1f\x7f]+$"

IN_MEMORY = " (in memory)"
"""How a request's name ends for a model or data that a Python caller holds."""
Name = Annotated[str, StringConstraints(min_length=1, max_length=200, pattern=_PRINTABLE)]
LongText = Annotated[str, StringConstraints(min_length=1, max_length=4096, pattern=_PRINTABLE)]
# Strict, or `true` would be read as 1.
Index = Annotated[int, Field(ge=0, le=1_000_000, strict=True)]
Count = Annotated[int, Field(ge=1, le=1_000_000, strict=True)]
Seed = Annotated[int, Field(ge=0, lt=2**32, strict=True)]
Flag = Annotated[bool, Field(strict=True)]
Strength = Annotated[float, Field(gt=0, le=1e12, strict=True)]
Device = Literal["auto", "cpu", "cuda"]

TextColumn = Name | Annotated[list[Name], Field(min_length=1, max_length=10)] | None
Interval = tuple[float, float]
Unit = Literal["word", "span", "text", "picture", "recording"]
"""What one example is. A span is a stretch of a text, or of a recording."""
Medium = Literal["text", "pictures", "sound"]
"""What a model reads."""
LabelType = Literal["class", "number"]


class Role(StrEnum):
    """What a field names. Uploading, the service's path guard and its workers all go by this mark."""

    DATASET = "dataset"
    FILE = "file"
    FOLDER = "folder"
    MODEL = "model"
    SAE = "SAE"
    TAGGER = "tagger"
    RESULT = "result"
    MODEL_PATTERN = "model pattern"
    """A study's model. It names nothing until it is a member's `MODEL`."""


DatasetLocation = Annotated[LongText, Role.DATASET]
FileLocation = Annotated[LongText, Role.FILE]
FolderLocation = Annotated[LongText, Role.FOLDER]
ModelLocation = Annotated[LongText, Role.MODEL]
SaeLocation = Annotated[LongText, Role.SAE]
TaggerLocation = Annotated[LongText, Role.TAGGER]
ResultLocation = Annotated[LongText, Role.RESULT]


@dataclass(frozen=True)
class Input:
    """Something that a request names, and that will be read."""

    field: str
    text: str
    role: Role


class Settings(BaseModel):
    """The base of every request. It is frozen, and refuses unknown fields."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        # Validators are built on first use, since a command uses few of the models that it imports.
        defer_build=True,
    )

    def with_inputs(self, replace: Callable[[Input], str], within: str | None = None) -> Self:
        """A copy with each path or name that it reads replaced. An entry's errors name the list that it is `within`."""
        changes: dict[str, Any] = {}
        for name, info in type(self).model_fields.items():
            value, role = getattr(self, name), _role_of(info.rebuild_annotation())
            if role and value is not None:
                changes[name] = replace(Input(within or info.alias or name, value, role))
            elif isinstance(value, list) and value and isinstance(value[0], Settings):
                changes[name] = [entry.with_inputs(replace, name) for entry in value]
        return self.model_copy(
            update={name: new for name, new in changes.items() if new != getattr(self, name)}
        )

    def inputs(self) -> list[Input]:
        found: list[Input] = []

        def note(named: Input) -> str:
            found.append(named)
            return named.text

        self.with_inputs(note)
        return found

    @classmethod
    def roles(cls) -> dict[str, Role]:
        """The fields that name something to read."""
        found = {name: _role_of(info.rebuild_annotation()) for name, info in cls.model_fields.items()}
        return {name: role for name, role in found.items() if role}

    def title(self) -> str:
        """The name of the MLflow run, for a job that was given none."""
        return type(self).__name__.removesuffix("Settings").lower()


def _role_of(annotation: Any) -> Role | None:
    if isinstance(annotation, Role):
        return annotation
    return next(filter(None, map(_role_of, get_args(annotation))), None)


def last_part(location: str) -> str:
    """A path's or a model's name, short enough for a title."""
    return PurePath(location).name[:100]


def absent(empty: Callable[[], Any] = lambda: None) -> Any:
    """The default of a field that only one kind of label has. JSON omits it for the other."""
    return Field(default_factory=empty, exclude_if=lambda value: value == empty())


OptionalScore = float | SkipJsonSchema[None]


class Record(BaseModel):
    """A piece of a stored result. A new field needs a default, so that older files still open."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, defer_build=True)


def migrating(*steps: migrations.Step) -> Any:
    """A validator that brings a stored document up to date. `steps[0]` leads from format 1 to 2, and so on."""

    def migrate(document: Any) -> Any:
        if not isinstance(document, dict):
            return document
        version = document.get("format_version", len(steps) + 1)
        for step in steps[version - 1 :] if isinstance(version, int) and version > 0 else ():
            document = step(document) | {"format_version": (version := version + 1)}
        return document

    return model_validator(mode="before")(migrate)


class AboutDataset(Settings):
    dataset: DatasetLocation
    """A folder, one file, a UD name (UD_Turkish-IMST, UD_Turkish-IMST@2.1), hf:OWNER/NAME, an upload's id,
    or 'sample'."""


class OfOneResult(Settings):
    """Which of a probe's results."""

    attribute: Name | None = None
    """Which attribute, if the probe has several."""
    layer: Index | None = None
    """Which layer, if the probe has several."""


AnySettings = TypeVar("AnySettings", bound=Settings)


def as_json(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A Python caller's fields. Paths become text; ranges and NumPy's arrays and numbers become plain ones."""
    return to_jsonable_python(dict(fields), fallback=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, range):
        return list(value)
    if not hasattr(value, "tolist"):
        raise DimprobeError(f"A request cannot hold a {type(value).__name__}. Give text, numbers or lists.")
    return value.tolist()


def parse_settings(model: type[AnySettings], request: Any, *, stored: bool = False) -> AnySettings:
    """Validate a request, or raise one message that names each field at fault and what it may be.

    A request that was `stored`, perhaps by an earlier release, is migrated first.
    """
    if stored:
        request = migrations.runnable_request(request)
    elif isinstance(request, Mapping) and (removed := min(REPLACED.keys() & request.keys(), default=None)):
        raise DimprobeError(f"The option {removed} was removed. Use {REPLACED[removed]}.", field=removed)
    try:
        return model.model_validate(request, context={"is_new": not stored})
    except ValidationError as error:
        faults: dict[str | None, list[str]] = {}
        for fault in error.errors(include_url=False, include_input=False)[:_MOST_FAULTS]:
            field, reason = _explain(model, fault)
            faults.setdefault(field, []).append(reason)
        message = " ".join(
            f"{field or 'The request'}: {'; or '.join(dict.fromkeys(reasons))}."
            for field, reasons in faults.items()
        )
        if error.error_count() > _MOST_FAULTS:
            message += f" There are {error.error_count() - _MOST_FAULTS:,} more faults."
        raise DimprobeError(message, field=next(iter(faults))) from None


def _explain(model: type[Settings], fault: Mapping[str, Any]) -> tuple[str | None, str]:
    cause = fault.get("ctx", {}).get("error")
    field = str(fault["loc"][0])[:100] if fault["loc"] else None
    if isinstance(cause, DimprobeError):
        return cause.field or field, str(cause).rstrip(".")
    if fault["type"] == "extra_forbidden":
        known = [info.alias or name for name, info in model.model_fields.items()]
        close = difflib.get_close_matches(field or "", known, n=1)
        hint = f" (did you mean {close[0]}?)" if close else f". The options are {', '.join(known)}"
        return field, f"no such option{hint}"
    if fault["type"] == "string_pattern_mismatch" and fault["ctx"]["pattern"] == _PRINTABLE:
        return field, "must not hold control characters"
    return field, fault["msg"][0].lower() + fault["msg"][1:]


def in_field_names(message: str, *models: type[Settings]) -> str:
    """The message with options spelt as fields: `--min-types` becomes `min_types`, except in a quoted command."""
    known = [{info.alias or name for name, info in model.model_fields.items()} for model in models]

    def rename(found: re.Match[str]) -> str:
        word = (found[1] or "").replace("-", "_")
        if any(word.removeprefix("no_") in fields for fields in known) and word.startswith("no_"):
            return f"{word.removeprefix('no_')}=False"
        return next((name for fields in known for name in (word, f"{word}s") if name in fields), found[0])

    return re.sub(r"`[^`]*`|(?<!\S)--([a-z][a-z-]*)", rename, message)


@contextmanager
def advising_on(kind: type[Settings]) -> Iterator[None]:
    """Respell the options in errors as fields, for a Python caller."""
    try:
        yield
    except DimprobeError as error:
        error.args = (in_field_names(str(error), kind),)
        raise
