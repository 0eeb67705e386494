"""One dataset or one model of a study, and finding a treebank in a UD folder."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from probing.data.languages import find_language, language_code
from probing.data.remote.releases import Release
from probing.data.sources import SAMPLE, find_files, is_named, paths_of
from probing.errors import DimprobeError
from probing.schema.fields import (
    AboutDataset,
    FileLocation,
    Flag,
    Input,
    LongText,
    Name,
    Role,
    SaeLocation,
    Settings,
    parse_settings,
)
from probing.schema.probe_request import Component, Layers, Pooling

FOLDER_NAME = re.compile(r"\{dataset\}")
"""In a model's name, what stands for each dataset's folder."""
Step = Annotated[int, Field(ge=0, le=10**15, strict=True)]


class DatasetEntry(AboutDataset):
    name: Name | None = None
    """What tables and figures call it. Default: its folder's name, less 'UD_'."""
    language: Name | None = None
    """Language code. Default: from the file names."""
    dev_file: FileLocation | None = None
    test_file: FileLocation | None = None
    text_column: Name | None = None
    label_columns: Annotated[list[Name], Field(max_length=200)] | None = None
    group_column: Name | None = None
    split_column: Name | None = None
    """Default: the study's, as for the other columns."""
    spans: Flag | None = None
    skip: LongText | None = None
    """Leave this dataset out, and report this reason."""

    def with_inputs(self, replace: Callable[[Input], str], within: str | None = None) -> Self:
        return self if self.skip else super().with_inputs(replace, within)

    @property
    def location(self) -> str:
        return self.dataset

    @property
    def stem(self) -> str:
        """The folder's or the file's name, or the UD name without its release."""
        return PurePath(self.dataset).name.partition("@")[0] or self.dataset

    @property
    def short_name(self) -> str:
        return self.name or self.stem.removeprefix("UD_")[-200:] or self.stem


class ModelEntry(Settings):
    model: Annotated[LongText, Role.MODEL_PATTERN]
    """As in a probe's request. {language} and {dataset} stand for each dataset's language code and
    folder name."""
    name: Name | None = None
    """What tables and figures call it. Default: the last part of the model's name."""
    revision: Name | None = None
    layers: Layers | None = None
    """Default: the study's."""
    pooling: Pooling | None = None
    """Default: the study's, as for `site`, `sae` and `joint`."""
    site: Component | None = None
    sae: SaeLocation | None = None
    joint: Flag | None = None
    step: Step | None = None
    """Where in training this is. Entries with one name and different steps are one model over time."""
    steps: Annotated[list[Step], Field(min_length=1, max_length=100)] | None = None
    """Stands for an entry at each of these steps, with {step} filled in in `model` and `revision`."""

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if ("{step}" in self.model + (self.revision or "")) != bool(self.steps):
            raise DimprobeError(
                'give steps together with {step} in the model or its revision, as in revision = "step{step}"',
                field="steps",
            )
        return self

    def at_each_step(self) -> list[Self]:
        name = self.name or self.lineage.replace("{step}", "").strip("-_ ") or "model"
        return [
            self.model_copy(
                update={
                    "name": name,
                    "model": self.model.replace("{step}", str(step)),
                    "revision": self.revision and self.revision.replace("{step}", str(step)),
                    "step": step,
                    "steps": None,
                }
            )
            for step in self.steps or ()
        ] or [self]

    @property
    def location(self) -> str:
        return f"{self.model}@{self.revision}" if self.revision else self.model

    @property
    def short_name(self) -> str:
        return self.lineage if self.step is None else f"{self.lineage}, step {self.step}"

    @property
    def lineage(self) -> str:
        """The name that it has at every step of training."""
        model = PurePath(self.model).name or self.model
        return self.name or " ".join(filter(None, (model, self.site, self.sae and "SAE")))[-200:]


def _from_text(entry: type[Settings], key: str) -> Callable[[Any], Settings]:
    def parse(given: Any) -> Settings:
        try:
            return parse_settings(entry, given if isinstance(given, Mapping | entry) else {key: given})
        except DimprobeError as error:
            raise DimprobeError(f"in an entry, {error}", field=f"{key}s") from None

    return parse


DatasetField = Annotated[
    DatasetEntry,
    BeforeValidator(_from_text(DatasetEntry, "dataset"), json_schema_input_type=LongText | DatasetEntry),
]
ModelField = Annotated[
    ModelEntry, BeforeValidator(_from_text(ModelEntry, "model"), json_schema_input_type=LongText | ModelEntry)
]


def locate(entry: DatasetEntry, ud_folder: str | None, *, needs_language: bool) -> DatasetEntry:
    """The entry with its place and language filled in, or with the reason to skip it."""
    if ud_folder and not entry.skip and (release := Release.parse(entry.dataset)):
        entry = _look_in(_existing_folder(ud_folder), entry, release)
    if needs_language and not entry.skip:
        return entry.model_copy(update={"language": _language(entry)})
    return entry


def _existing_folder(text: str) -> Path:
    folder = os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        raise DimprobeError(
            f"{text} is not a folder. Give the one that holds UD_English-EWT and the like.", field="ud_folder"
        )
    return Path(folder).absolute()


def _look_in(folder: Path, entry: DatasetEntry, release: Release) -> DatasetEntry:
    names = [f"{release.repository}-r{release.number}", release.repository]
    language, _, part = release.repository.removeprefix("UD_").partition("-")
    # The 2.1 bundle calls each language's first treebank by the language alone.
    if (known := find_language(language)) and known.treebank == part:
        names.append(f"UD_{language}")
    found = next((folder / name for name in names if os.path.isdir(folder / name)), None)  # noqa: PTH112
    if found is None:
        return entry.model_copy(update={"skip": f"{folder} has no {' or '.join(names[1:])}"})
    # Dealing a test set into three splits would run, but would not be the treebank that was named.
    if not any(found.glob("*train*.conllu*")):
        return entry.model_copy(update={"skip": f"{found} has no train split"})
    return entry.model_copy(update={"dataset": str(found)})


def _language(entry: DatasetEntry) -> str:
    if entry.language:
        code = language_code(entry.language, [])
    elif entry.dataset == SAMPLE:
        code = "en"
    elif is_named(entry.dataset) and (release := Release.parse(entry.dataset)):
        known = find_language(release.repository.removeprefix("UD_").partition("-")[0])
        code = known.code if known else None
    else:
        code = language_code(None, paths_of(find_files(entry.dataset)))
    if code is None:
        raise DimprobeError(
            f"A model is named by {{language}}, but nothing shows the language of {entry.dataset}. "
            f'List it as {{ dataset = "{entry.dataset}", language = "xx" }}.',
            field="datasets",
        )
    return code
