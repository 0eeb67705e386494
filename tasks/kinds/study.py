"""A study: its members are probes, and its own work is the summary once they have all ended."""

from collections.abc import Callable, Sequence
from textwrap import shorten
from typing import Any

from probing.report.rows import Row, probed_at, tidy_rows
from probing.report.study.tables import write_study_tables
from probing.report.study.view import mean_curves
from probing.schema.fields import Settings
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import ProbeOutcome
from probing.studies.request import StudySettings
from probing.studies.summary import StudyOutcome
from tasks.kinds.kind import Finished, Kind, with_run_id
from tasks.kinds.probe import ProbeKind, layer_key
from tasks.tracking.runs import Run, key


class StudyKind(Kind[StudySettings, StudyOutcome]):
    name = "study"
    route = "/studies"
    description = "A probe of every dataset with every model, and their comparison."
    example = {"datasets": ["sample"], "estimators": ["blend", "map"], "k": 10}
    settings_model = StudySettings
    outcome_model = StudyOutcome
    resumes = True

    def settle(self, settings: StudySettings, name_of: Callable[[str], str]) -> StudySettings:
        entries: dict[str, Sequence[Any]] = {"treebanks": settings.datasets, "models": settings.models}
        named = {field: _named_as_uploaded(each, name_of) for field, each in entries.items()}
        return settings.model_copy(update=named).located()

    def members(self, settings: StudySettings) -> list[tuple[str, str, Settings]]:
        found: list[tuple[str, str, Settings]] = []
        for member in settings.named_members():
            seed = f" · seed {member.settings.seed}" if settings.seeds else ""
            found.append((f"{member.treebank_name} · {member.series}{seed}", ProbeKind.name, member.settings))
        return found

    def params(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Without a single value that a list took the place of, since no member ran with it."""
        replaced = [name for name in ("estimator", "seed") if settings.get(f"{name}s")]
        return {name: value for name, value in settings.items() if name not in replaced}

    def device(self, settings: StudySettings) -> str:
        """Transfer needs the vectors, which a worker without them in its cache must compute."""
        wanted = {ProbeKind().device(member) for member in settings.members()} if settings.transfer else set()
        return min(wanted - {"cpu"}, default="cpu")

    def title(self, settings: StudySettings) -> str:
        datasets = ", ".join(each.short_name for each in settings.datasets)
        models = ", ".join(each.short_name for each in settings.models)
        parts = [self.name, datasets, models, ", ".join(settings.estimators)]
        return " · ".join(shorten(part, 100, placeholder=" …") for part in parts if part)

    def variant(self, settings: StudySettings) -> str:
        shared = {name: value for name, value in settings if name in ProbeSettings.model_fields}
        return ProbeKind().variant(ProbeSettings(treebank="sample").model_copy(update=shared))

    def rows(self, outcome: StudyOutcome) -> list[Row]:
        return tidy_rows(outcome.results)

    def log_children(self, finished: Finished[StudyOutcome], parent: Run) -> StudyOutcome:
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
        write_study_tables(outcome, finished.folder)
        return outcome

    def log(self, finished: Finished[StudyOutcome], run: Run) -> None:
        results, summary = finished.outcome.results, finished.outcome.summary
        run.metrics({"results": len(results), "failed": len(summary.failed), "skipped": len(summary.skipped)})
        run.tags({"model_labelled": str(any(result.model_labelled for result in results)).lower()})
        for means in summary.means:
            layer = layer_key(probed_at(results, means.series, means.layer))
            for score, by_step in mean_curves(means).items():
                name = key(f"mean_{score.name}", means.series, layer)
                run.curve(name, by_step.values(), by_step)
        run.artifacts(finished.folder)


def _named_as_uploaded(entries: Sequence[Any], name_of: Callable[[str], str]) -> list[Any]:
    """An upload with no name in the study takes its own, with the start of its id if another entry has that too."""
    names = [" ".join(map(name_of, entry.short_name.split(" "))) for entry in entries]

    def renamed(entry: Any, name: str) -> Any:
        start = f" ({entry.location.removeprefix('upload-')[:6]})" if names.count(name) > 1 else ""
        return entry if name == entry.short_name else entry.model_copy(update={"name": name[:190] + start})

    return list(map(renamed, entries, names))
