"""A study: its members are probes, and its own work is the summary once they have all ended."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from probing.errors import DimprobeError
from probing.report.rows import write_study_tables
from probing.schema.fields import Input, Settings
from probing.schema.results import ProbeOutcome
from probing.study.study_request import StudySettings
from probing.study.summary import StudyOutcome
from tasks.kinds.kind import Finished, Kind, Role, replace_fields
from tasks.tracking.keys import key
from tasks.tracking.runs import Run

if TYPE_CHECKING:
    from tasks.running.workspace import Workspace

_ENTRY_FIELDS: dict[str, Role] = {"treebank": "treebank", "dev_file": "file", "test_file": "file"}


class StudyKind(Kind[StudySettings, StudyOutcome]):
    settings_model = StudySettings
    outcome_model = StudyOutcome
    resumes = True

    def with_inputs(self, settings: StudySettings, replace: Callable[[Input], str]) -> StudySettings:
        """Only what `settle` looks at. Models may be patterns, and are inputs of the members."""

        def in_entry(named: Input) -> str:
            return replace(Input("treebanks", named.text, named.role))

        treebanks = [
            entry if entry.skip else replace_fields(entry, _ENTRY_FIELDS, in_entry)
            for entry in settings.treebanks
        ]
        settings = replace_fields(settings, {"ud_folder": "folder"}, replace)
        return settings.model_copy(update={"treebanks": treebanks})

    def settle(self, settings: StudySettings) -> StudySettings:
        return settings.located()

    def members(self, settings: StudySettings) -> list[tuple[str, Settings]]:
        return [("probe", member) for member in settings.members()]

    def device(self, settings: StudySettings) -> str:
        return "cpu"

    def title(self, settings: StudySettings) -> str:
        return settings.name

    def run(self, settings: StudySettings, workspace: "Workspace") -> StudyOutcome:
        from probing.report.study_report import summarise_study

        members = workspace.members()
        runs = [
            ProbeOutcome.model_validate_json(outcome) if outcome else job.error or "It was cancelled."
            for job, outcome in members
        ]
        if not any(outcome for _, outcome in members):
            raise DimprobeError(
                f"None of the study's {len(runs)} probes succeeded. The first: {runs[0]}",
                field=members[0][0].error_field,
            )

        def read_artifact(member: int, name: str) -> bytes:
            return (workspace.fetch(members[member][0].id) / name).read_bytes()

        return summarise_study(settings, runs, workspace.folder, read_artifact, workspace.progress)

    def log_children(self, finished: Finished[StudyOutcome], parent: Run) -> StudyOutcome:
        """The members were logged before the study, so this only gathers their runs' ids."""
        run_ids = {
            (member, result.folder): result.run_id
            for member, outcome in enumerate(finished.member_outcomes)
            if outcome
            for result in ProbeOutcome.model_validate_json(outcome).results
        }
        results = [
            result.model_copy(update={"run_id": run_ids[result.member, result.folder]})
            for result in finished.outcome.results
        ]
        outcome = finished.outcome.model_copy(update={"results": results})
        # The tables have a column for the ids. They are written aside, since somebody may be reading them.
        with tempfile.TemporaryDirectory(dir=finished.folder.parent) as drafts:
            write_study_tables(outcome, Path(drafts))
            for draft in Path(drafts).iterdir():
                draft.replace(finished.folder / draft.name)
        return outcome

    def log(self, finished: Finished[StudyOutcome], run: Run) -> None:
        outcome = finished.outcome
        summary = outcome.summary
        run.metrics(
            {"results": len(outcome.results), "failed": len(summary.failed), "skipped": len(summary.skipped)}
        )
        run.tags({"model_labelled": str(any(result.model_labelled for result in outcome.results)).lower()})
        for means in summary.means:
            for metric in ("lbnmi", "nmi", "lba"):
                by_step = getattr(means, metric)
                run.curve(
                    key(f"mean_{metric}", means.series, f"layer {means.layer}"), by_step.values(), by_step
                )
        run.artifacts(finished.folder)
