"""The kinds of job. Routes, the client's handles, the job table's rows and MLflow's runs all derive from `KINDS`.

A new kind needs a request, an `Outcome`, an operation, and a row here. The client imports this module, so a row only
names its operation, which may load torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, TypeVar, cast

from pydantic import BaseModel

from probing.encoders.naming import parse_source
from probing.errors import DimprobeError
from probing.io.disk import digest_of, write_record
from probing.outcomes.ablate import AblateOutcome
from probing.outcomes.answer import AnswerOutcome
from probing.outcomes.apply import ApplyOutcome
from probing.outcomes.base import Outcome
from probing.outcomes.cards import CardsOutcome
from probing.outcomes.monitor import MonitorOutcome
from probing.outcomes.patch import PatchOutcome
from probing.outcomes.probe import ProbeOutcome, result_metrics
from probing.outcomes.steer import SteerOutcome
from probing.outcomes.study import StudyOutcome
from probing.outcomes.tagger import EvaluationOutcome, TaggerOutcome, TaggingOutcome
from probing.outcomes.transfer import TransferOutcome
from probing.report.verdict import verdict
from probing.schema.ablation import AblateSettings
from probing.schema.answers import AnswerSettings
from probing.schema.applications import ApplySettings, TransferSettings
from probing.schema.cards import CardsSettings
from probing.schema.edits import PatchSettings, SteerSettings
from probing.schema.fields import Settings, parse_settings
from probing.schema.monitoring import MonitorSettings
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Result
from probing.schema.tagger_jobs import EvaluationSettings, TaggerSettings, TaggingSettings
from probing.studies.request import StudySettings
from probing.wording import excerpt, listing
from tasks.tracking.runs import Run, as_markdown, key

_SOME_ID = "0" * 32
_SOME_UPLOAD = f"upload-{_SOME_ID}"
AnyOutcome = TypeVar("AnyOutcome", bound=Outcome | Result)


def _spelt_out(options: dict[str, Any]) -> str:
    """The options for a run's name. Its params have them all, in full."""
    values = (
        "+".join(map(str, each)) if isinstance(each, list) else PurePath(str(each)).name
        for each in options.values()
    )
    return listing([f"{name}={excerpt(value, 24)}" for name, value in zip(options, values, strict=True)], 3)


@dataclass(frozen=True)
class Finished:
    """A job that succeeded, as it is handed over for logging."""

    outcome: Any
    folder: Path
    """The job's artifacts."""
    member_outcomes: list[str | None]
    """For each member, its outcome's JSON if it has one."""
    title: str


@dataclass(frozen=True)
class Kind:
    name: str
    """Its name in the job table."""
    route: str
    settings_model: type[Settings]
    outcome_model: type[Outcome]
    operation: str
    """`module:function`, of a function from a request and a context to an outcome."""
    example: dict[str, Any]
    """A request, for the API's docs page."""
    resumes: bool = False
    """Whether running the same request again without the service takes up where it stopped."""

    @property
    def description(self) -> str:
        return self.settings_model.__doc__ or ""

    def settle(self, settings: Any, name_of: Callable[[str], str]) -> Settings:
        """The settings to store, once the guards have passed. `name_of` turns an upload's id into its name."""
        return settings

    def members(self, settings: Any) -> list[tuple[str, str, Settings]]:
        """The name, kind and settings of each job that must end before this one runs."""
        return []

    def device(self, settings: Any) -> str:
        """`cuda` to need a GPU worker, `auto` to prefer one, `cpu` to have no use for one."""
        return getattr(settings, "device", "cpu")

    def variant(self, settings: Any) -> str:
        """The options that tell this run from others with its title."""
        chosen = settings.model_dump(
            include={"site", "layers", "unit", "position", "to", "values"}, exclude_defaults=True
        )
        return _spelt_out(chosen)

    def params(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The stored request, as the run's params."""
        return settings

    def outcome_so_far(self, settings: Any, checkpoint: Path) -> Outcome | None:
        """What a running job has ready for `log_children`."""
        return None

    def log_children(self, finished: Finished, parent: Run) -> Outcome:
        """Open and fill any child runs, and return the outcome with their ids. A member's `parent` is its study's."""
        return finished.outcome


class ProbeKind(Kind):
    """Each result gets a child run."""

    def device(self, settings: ProbeSettings) -> str:
        gains_from_gpu = (
            parse_source(settings.model).uses_gpu or settings.labels_from or settings.engine == "triton"
        )
        return "cpu" if settings.device == "auto" and not gains_from_gpu else settings.device

    def variant(self, settings: ProbeSettings) -> str:
        place = {} if settings.preset else {"layers": "last"}
        usual = ProbeSettings.model_validate(
            {"dataset": "sample", "preset": settings.preset, **place}
        ).model_dump()
        chosen = settings.model_dump(
            exclude={"dataset", "model", "missing_attributes", "dev_score", "device", "engine", "cards"}
        )
        return _spelt_out(
            {
                name: value
                for name, value in chosen.items()
                if value != usual[name] or (name, value) == ("preset", "paper")
            }
        )

    def outcome_so_far(self, settings: ProbeSettings, checkpoint: Path) -> ProbeOutcome:
        results = [Result.model_validate_json(file.read_bytes()) for file in checkpoint.glob("*/result.json")]
        return ProbeOutcome(
            settings=settings, results=sorted(results, key=lambda each: (each.attribute, each.layer))
        )

    def log_children(self, finished: Finished, parent: Run) -> ProbeOutcome:
        outcome, results = finished.outcome, []
        for position, result in enumerate(outcome.results):
            # A later attempt may find other data or weights, and its result is then another.
            identity = f"{result.folder}/{digest_of([result.data_hash, result.model_revision])[:8]}"
            name = _child_name(result, outcome.results, finished.title)
            run = parent.child(identity, name, position, as_markdown(verdict(result)))
            results.append(with_run_id(result, run.id))
            write_record(finished.folder / result.folder / "result.json", results[-1])
            if not run.is_complete:
                with run.ending():
                    _log_result(run, result, outcome.settings)
                    run.artifacts(finished.folder / result.folder)
        return outcome.model_copy(update={"results": results})


def _child_name(result: Result, siblings: Sequence[Result], title: str) -> str:
    """MLflow's lists and legends cut a name short, so what tells a job's results apart comes first."""
    first, *rest = title.split(" · ")
    layer = [f"L{result.layer}"] if len({each.layer for each in siblings}) > 1 else []
    if len({each.attribute for each in siblings}) > 1:
        return " · ".join([" ".join([*layer, result.attribute]), title])
    return " · ".join([*layer, first, result.attribute, *rest])


def _log_result(run: Run, result: Result, settings: ProbeSettings) -> None:
    identity = result.model_dump(include={"attribute", "site", "language", "model_revision", "data_hash"})
    identity["layer"] = result.layer_label
    run.params(settings.model_dump(mode="json") | identity)
    run.params(result.model_dump(include={"values", "dimensions", "width", "estimator"}))
    run.params({key("software", name): value for name, value in result.software or ()})
    run.params({key("fitted", name): value for name, value in result.fitted.items()})
    run.dataset(result.dataset, result.data_hash, settings.dataset)
    run.tags(
        identity
        | result.model_dump(include={"dataset", "model", "estimator", "model_labelled", "dimension_names"})
    )
    run.tags({"warnings": " ".join(result.warnings) or None})
    run.metrics(result_metrics(result))


class StudyKind(Kind):
    """Its members are probes, and its own work is the summary once they have all ended."""

    def settle(self, settings: StudySettings, name_of: Callable[[str], str]) -> StudySettings:
        entries: dict[str, Sequence[Any]] = {"datasets": settings.datasets, "models": settings.models}
        named = {field: _named_as_uploaded(each, name_of) for field, each in entries.items()}
        return settings.model_copy(update=named).located()

    def members(self, settings: StudySettings) -> list[tuple[str, str, Settings]]:
        found: list[tuple[str, str, Settings]] = []
        for member in settings.named_members():
            seed = f" · seed {member.settings.seed}" if settings.seeds else ""
            found.append((f"{member.dataset_name} · {member.series}{seed}", PROBE.name, member.settings))
        return found

    def params(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The request without any single value that a list replaced, since no member ran with it."""
        replaced = [name for name in ("estimator", "seed") if settings.get(f"{name}s")]
        return {name: value for name, value in settings.items() if name not in replaced}

    def device(self, settings: StudySettings) -> str:
        """Transfer may need a GPU, to compute the vectors that a worker does not have in its cache."""
        wanted = {PROBE.device(member) for member in settings.members()} if settings.transfer else set()
        return min(wanted - {"cpu"}, default="cpu")

    def variant(self, settings: StudySettings) -> str:
        shared = {name: value for name, value in settings if name in ProbeSettings.model_fields}
        return PROBE.variant(ProbeSettings.model_construct(**shared, dataset="sample"))

    def log_children(self, finished: Finished, parent: Run) -> StudyOutcome:
        """The members were logged before the study, so this only gathers their runs' ids."""
        run_ids = {
            (member, result.folder): result.run_id
            for member, outcome in enumerate(finished.member_outcomes)
            if outcome
            for result in ProbeOutcome.model_validate_json(outcome).results
        }
        results = [with_run_id(each, run_ids[each.member, each.folder]) for each in finished.outcome.results]
        outcome = finished.outcome.model_copy(update={"results": results})
        # The tables have a column for the ids.
        outcome.write_tables(finished.folder)
        return outcome


def _named_as_uploaded(entries: Sequence[Any], name_of: Callable[[str], str]) -> list[Any]:
    """The entries with each unnamed upload given its own name, and the start of its id if two share one."""
    names = [" ".join(map(name_of, entry.short_name.split(" "))) for entry in entries]

    def renamed(entry: Any, name: str) -> Any:
        start = f" ({entry.location.removeprefix('upload-')[:6]})" if names.count(name) > 1 else ""
        return entry if name == entry.short_name else entry.model_copy(update={"name": name[:190] + start})

    return list(map(renamed, entries, names))


PROBE = ProbeKind(
    "probe",
    "/probes",
    ProbeSettings,
    ProbeOutcome,
    "probing.operations.probe:probe",
    {"dataset": "sample", "attributes": ["Tense"], "k": 10},
)
STUDY = StudyKind(
    "study",
    "/studies",
    StudySettings,
    StudyOutcome,
    "probing.operations.study:study",
    {"datasets": ["sample"], "layers": [6, 12], "k": 10},
    resumes=True,
)
KINDS: dict[str, Kind] = {
    kind.name: kind
    for kind in (
        PROBE,
        Kind(
            "application",
            "/applications",
            ApplySettings,
            ApplyOutcome,
            "probing.operations.apply:apply",
            {"result": _SOME_ID, "file": _SOME_UPLOAD},
        ),
        Kind(
            "cards",
            "/cards",
            CardsSettings,
            CardsOutcome,
            "probing.operations.cards:cards",
            {"result": _SOME_ID},
        ),
        Kind(
            "patch",
            "/patches",
            PatchSettings,
            PatchOutcome,
            "probing.operations.patch:patch",
            {"pairs": _SOME_UPLOAD, "model": "EleutherAI/pythia-70m", "site": "mlp", "layers": [5]},
        ),
        Kind(
            "ablation",
            "/ablations",
            AblateSettings,
            AblateOutcome,
            "probing.operations.ablate:ablate",
            {"dataset": _SOME_UPLOAD, "model": "EleutherAI/pythia-70m", "values": ["German"]},
        ),
        Kind(
            "steer",
            "/steerings",
            SteerSettings,
            SteerOutcome,
            "probing.operations.steer:steer",
            {"result": _SOME_ID, "prompts": _SOME_UPLOAD, "toward": "positive", "strengths": [4, 16]},
        ),
        Kind(
            "monitor",
            "/monitors",
            MonitorSettings,
            MonitorOutcome,
            "probing.operations.monitor:monitor",
            {"result": _SOME_ID, "texts": _SOME_UPLOAD, "value": "negative", "calibration": _SOME_UPLOAD},
        ),
        Kind(
            "transfer",
            "/transfers",
            TransferSettings,
            TransferOutcome,
            "probing.operations.transfer:transfer",
            {"result": _SOME_ID, "dataset": _SOME_UPLOAD},
        ),
        Kind(
            "answer",
            "/answers",
            AnswerSettings,
            AnswerOutcome,
            "probing.operations.answer:answer",
            {
                "questions": _SOME_UPLOAD,
                "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
                "answer_column": "answer",
            },
        ),
        STUDY,
        Kind(
            "tagger",
            "/taggers",
            TaggerSettings,
            TaggerOutcome,
            "tasks.worker.tagger_jobs:train",
            {"target": "sample", "preset": "paper", "epochs": 2, "lstm_width": 32},
            resumes=True,
        ),
        Kind(
            "evaluation",
            "/taggers/evaluations",
            EvaluationSettings,
            EvaluationOutcome,
            "tasks.worker.tagger_jobs:evaluate",
            {"tagger": _SOME_ID, "dataset": "sample"},
        ),
        Kind(
            "tagging",
            "/taggers/taggings",
            TaggingSettings,
            TaggingOutcome,
            "tasks.worker.tagger_jobs:tag",
            {"tagger": _SOME_ID, "file": _SOME_UPLOAD},
        ),
    )
}


def kind_named(name: str) -> Kind:
    if name not in KINDS:
        raise DimprobeError(
            f"This dimprobe knows no job of kind {name!r}, only {', '.join(KINDS)}. Upgrade it."
        )
    return KINDS[name]


def kind_of(settings: type[Settings]) -> Kind:
    return next(kind for kind in KINDS.values() if kind.settings_model is settings)


def settings_of(kind_name: str, stored: dict[str, Any]) -> Settings:
    """A request from the job table."""
    return parse_settings(kind_named(kind_name).settings_model, stored, stored=True)


def probe_results(outcome: BaseModel) -> list[Result]:
    """The probes' results in an outcome of any kind."""
    return [each for each in getattr(outcome, "results", ()) if isinstance(each, Result)]


def with_run_id(record: AnyOutcome, run_id: str | None) -> AnyOutcome:
    return cast(AnyOutcome, record.model_copy(update={"run_id": run_id}))
