"""The request for a study, from TOML or fields, and the probes that it stands for."""

import itertools
import os
import re
import textwrap
import tomllib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationInfo, create_model, field_validator, model_validator

from probing.data.languages import find_language, language_code
from probing.data.sources import SAMPLE, Release, find_files, is_named, paths_of
from probing.encoders.naming import parse_source
from probing.errors import DimprobeError
from probing.schema.fields import (
    AboutDataset,
    FileLocation,
    Flag,
    FolderLocation,
    Input,
    LongText,
    Name,
    Role,
    SaeLocation,
    Seed,
    Settings,
    TextColumn,
    parse_settings,
)
from probing.schema.probe_request import (
    MBERT,
    PRESETS,
    Component,
    Estimator,
    EstimatorField,
    Layers,
    Pooling,
    ProbeSettings,
    names_a_place,
    with_implied,
)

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
    text_column: TextColumn = None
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
    """Make an entry for each of these steps, with {step} filled in in `model` and `revision`."""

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


_MOST_MEMBERS = 2000
_MOST_MODELS = 100
REPLICATE_SHARE = 0.8
"""The share of a dataset's own train and dev that each seed draws. Otherwise the seed would change nothing."""
_SET_PER_MEMBER = {"dataset", "dev_file", "test_file", "model", "missing_attributes"}
_SHARED_FIELDS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in ProbeSettings.model_fields.items()
    if name not in _SET_PER_MEMBER
}

if TYPE_CHECKING:
    _SharedSettings = ProbeSettings
else:
    _SharedSettings = create_model("SharedSettings", __base__=Settings, **_SHARED_FIELDS)


@dataclass(frozen=True)
class Member:
    """One probe of a study, with the names that it goes by there."""

    dataset_name: str
    series: str
    settings: ProbeSettings
    model: ModelEntry


_STUDY_PRESETS = {"paper": {"share_values": False}}
_ALL_NEURONS = {name: PRESETS["neurons"][name] for name in ("site", "layers", "joint")}


def _as_mapping(entry: Any) -> dict[str, Any]:
    return dict(entry) if isinstance(entry, Mapping | ModelEntry) else {"model": entry}


class StudySettings(_SharedSettings):
    """Every dataset with every model. Any other field of a probe's request applies to them all."""

    name: Name = "study"
    """The title of the report and of the MLflow run."""
    datasets: list[DatasetField] = Field(min_length=1, max_length=500)
    """Each as a probe's dataset is given, or as a table with `dataset` and its own options."""
    models: list[ModelField] = Field([ModelEntry(model=MBERT)], min_length=1, max_length=_MOST_MODELS)
    """Each as a probe's model is given, or as a table with `model` and its own options."""
    estimators: list[EstimatorField] = Field([], max_length=20)
    """Probe with each of these in turn, in place of `estimator`."""
    seeds: list[Seed] = Field([], max_length=50)
    """Repeat every probe with each of these, in place of `seed`. On a dataset's own splits, each learns from
    its own 80% of train and dev."""
    share_values: Flag = True
    """Probe only the values that are eligible in every dataset and with every seed. The paper preset turns it off."""
    transfer: Flag = False
    """Score each dataset's dimensions on every other dataset."""
    ud_folder: FolderLocation | None = None
    """Look for UD names in this folder instead of downloading them, and skip those that it lacks."""

    @model_validator(mode="before")
    @classmethod
    def _fill(cls, request: Any) -> Any:
        if not isinstance(request, Mapping):
            return request
        # A study's report shows no cards, and hundreds of results with them would swell its outcome.
        request = {
            "cards": bool(request.get("card_corpus")),
            **_STUDY_PRESETS.get(str(request.get("preset")), {}),
            **request,
        }
        given = request.get("models")
        entries = [_as_mapping(each) for each in given] if isinstance(given, list) else []
        if not any(map(names_a_place, entries)):
            return with_implied(request)
        if request.get("preset") is None and not names_a_place(request):
            # The other models get the default place. All share the study's k and checks, so that they compare.
            request["models"] = [each if names_a_place(each) else _ALL_NEURONS | each for each in entries]
        return with_implied(request, default_preset=None)

    @field_validator("models")
    @classmethod
    def _expand_steps(cls, models: list[ModelEntry]) -> list[ModelEntry]:
        models = [each for entry in models for each in entry.at_each_step()]
        if len(models) > _MOST_MODELS:
            raise DimprobeError(f"with their steps these are {len(models)}; give at most {_MOST_MODELS}")
        return models

    @model_validator(mode="after")
    def _check_members(self, info: ValidationInfo) -> Self:
        # A stored study may list blend twice, in place of two estimators that were removed.
        is_new = (info.context or {}).get("is_new")
        for field, names in (
            ("datasets", _names(self.datasets)),
            ("models", _names(self.models)),
            ("estimators", self.estimators if is_new else []),
            ("seeds", list(map(str, self.seeds))),
        ):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                remedy = ", or give each entry its own name" if field in ("datasets", "models") else ""
                raise DimprobeError(f"{repeated[0]} is listed twice; list it once{remedy}", field=field)
        if self.seeds and self.seed:
            raise DimprobeError("give seed or seeds, not both", field="seeds")
        if self.transfer and len(self.datasets) < 2:
            raise DimprobeError("it needs two datasets or more", field="transfer")
        count = len(self.datasets) * len(self.models) * len(self._estimators()) * len(self._seeds())
        if count > _MOST_MEMBERS:
            raise DimprobeError(
                f"this makes {count} probes, and a study holds at most {_MOST_MEMBERS}; split it",
                field="datasets",
            )
        for estimator in self._estimators():
            try:
                self._probe(self.datasets[0], ModelEntry(model=MBERT), estimator, self.seed)
            except DimprobeError as error:
                raise DimprobeError(str(error).removeprefix(f"{error.field}: "), field=error.field) from None
        return self

    def located(self) -> Self:
        """The study with its datasets looked up, so that it means the same later and on any machine."""
        needs_language = any("{language}" in entry.model for entry in self.models) and not self.language
        datasets = [
            locate(entry.model_copy(update={"name": name}), self.ud_folder, needs_language=needs_language)
            for entry, name in zip(self.datasets, _names(self.datasets), strict=True)
        ]
        if all(entry.skip for entry in datasets):
            raise DimprobeError(
                f"Every dataset of this study is skipped. The first, {datasets[0].name}: {datasets[0].skip}.",
                field="ud_folder" if self.ud_folder else "datasets",
            )
        return self.model_copy(update={"datasets": datasets, "ud_folder": None})

    def members(self) -> list[ProbeSettings]:
        """The probes to run. Each embeds its dataset once for all its layers and attributes."""
        return [member.settings for member in self.named_members()]

    def title(self) -> str:
        datasets = ", ".join(each.short_name for each in self.datasets)
        models = ", ".join(each.short_name for each in self.models)
        parts = ["study", datasets, models, ", ".join(self.estimators)]
        return " · ".join(textwrap.shorten(part, 100, placeholder=" …") for part in parts if part)

    def named_members(self) -> list[Member]:
        """Seeds and estimators vary slowest, so that a second one finds the first's vectors in the cache."""
        datasets = [entry for entry in self.located().datasets if not entry.skip]
        models = zip(self.models, _names(self.models), strict=True)
        return [
            Member(
                dataset_name=dataset.short_name,
                series=f"{name}, {estimator}" if len(self.estimators) > 1 else name,
                settings=self._probe(dataset, model, estimator, seed),
                model=model,
            )
            for seed, estimator, (model, name), dataset in itertools.product(
                self._seeds(), self._estimators(), models, datasets
            )
        ]

    def _seeds(self) -> list[int]:
        return self.seeds or [self.seed]

    def _estimators(self) -> list[Estimator]:
        return self.estimators or [self.estimator]

    def _probe(
        self, dataset: DatasetEntry, model: ModelEntry, estimator: Estimator, seed: int
    ) -> ProbeSettings:
        shared = self.model_dump(include=set(_SHARED_FIELDS))
        shared |= dataset.model_dump(exclude={"name", "skip"}, exclude_none=True)
        # Not str.format: a path may hold other braces.
        name = model.model.replace("{language}", language_code(shared["language"], []) or "")
        name = FOLDER_NAME.sub(lambda _: dataset.stem, name)
        own = model.model_dump(exclude={"name", "step"}, exclude_none=True)
        # Options that this kind of model cannot take are dropped, since they are meant for the study's other models.
        kind = parse_source(name).kind
        if kind in ("fasttext", "word_list"):
            shared["layers"] = "last"
        if kind != "transformer":
            controls = [control for control in self.controls if control != "untrained"]
            shared |= {"revision": None, "site": None, "sae": None, "controls": controls}
        if len(self.seeds) > 1 and self.split_by == "treebank" and self.train_share == 1:
            shared["train_share"] = REPLICATE_SHARE
        if model.sae and self.joint and self.site == "mlp":  # An SAE knows its own site.
            shared["site"] = None
        layers = own.get("layers", shared["layers"])
        has_several = layers == "all" or (layers != "last" and len(layers) > 1)
        shared["dev_score"] |= has_several and not own.get("joint", self.joint)
        own |= {"model": name, "estimator": estimator, "seed": seed, "missing_attributes": "skip"}
        return parse_settings(ProbeSettings, shared | own)


def _names(entries: list[DatasetEntry] | list[ModelEntry]) -> list[str]:
    """Short names, or whole locations where two short names would be the same."""
    counts = Counter(entry.short_name for entry in entries)
    return [
        entry.short_name if entry.name or counts[entry.short_name] == 1 else entry.location[-200:]
        for entry in entries
    ]


_NAMED = resources.files("probing.studies") / "named"


def study_names() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in _NAMED.iterdir() if file.name.endswith(".toml"))


def named_study(name: str) -> dict[str, Any]:
    """The request of a study that ships with the package. It never reads a user's file."""
    if name not in study_names():
        raise DimprobeError(f"No study is named {name!r}. The named studies are: {', '.join(study_names())}.")
    return tomllib.loads((_NAMED / f"{name}.toml").read_text(encoding="utf-8"))


def study_fields(source: str | Path) -> dict[str, Any]:
    """Of a named study or a TOML file. Relative paths in it start at the working directory."""
    is_named = isinstance(source, str) and source in study_names()
    return named_study(str(source)) if is_named else _read(Path(source).expanduser())


def load_study(source: str | Path, overrides: Mapping[str, Any] | None = None) -> StudySettings:
    return parse_settings(StudySettings, {**study_fields(source), **(overrides or {})})


def _read(path: Path) -> dict[str, Any]:
    try:
        return {"name": path.stem, **tomllib.loads(path.read_text(encoding="utf-8-sig"))}
    except OSError as error:
        raise DimprobeError(
            f"Cannot read the study {path}: {error.strerror}. "
            f"Give a TOML file, or a named study: {', '.join(study_names())}."
        ) from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise DimprobeError(
            f'{path} is not valid TOML in UTF-8: {error}. A study looks like: datasets = ["sample"]'
        ) from None
