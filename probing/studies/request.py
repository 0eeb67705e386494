"""The request for a study, from TOML or fields, and the probes that it stands for."""

import itertools
import textwrap
import tomllib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, ValidationInfo, create_model, field_validator, model_validator

from probing.data.languages import language_code
from probing.encoders.naming import parse_source
from probing.errors import DimprobeError
from probing.schema.fields import Flag, FolderLocation, Name, Seed, Settings, parse_settings
from probing.schema.probe_options import Estimator, EstimatorField
from probing.schema.probe_request import MBERT, PRESETS, ProbeSettings, names_a_place, with_implied
from probing.studies.entries import FOLDER_NAME, DatasetEntry, DatasetField, ModelEntry, ModelField, locate

_MOST_MEMBERS = 2000
_MOST_MODELS = 100
REPLICATE_SHARE = 0.8
"""What each seed draws of a dataset's own train and dev splits, which no seed would change otherwise."""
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
        # What a model cannot have is meant for the study's other models.
        kind = parse_source(name).kind
        if kind in ("fasttext", "word_list"):
            shared["layers"] = "last"
        if kind != "transformer":
            controls = [control for control in self.controls if control != "untrained"]
            shared |= {"revision": None, "intervene": 0, "site": None, "sae": None, "controls": controls}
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
