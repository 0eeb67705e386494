"""What each kind of job does. This loads torch, so only the runner and local runs import it."""

import time
from functools import singledispatch

from pydantic import BaseModel

from probing.errors import DimprobeError
from probing.pipeline import run_probe
from probing.report.study_report import summarise_study
from probing.schema.fields import Input, Role, Settings
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import ProbeOutcome
from probing.schema.tagger_jobs import (
    RESULT_FILE,
    TAGGED_FILE,
    EvaluationOutcome,
    EvaluationSettings,
    TaggerOutcome,
    TaggerSettings,
    TaggingOutcome,
    TaggingSettings,
)
from probing.study.study_request import StudySettings
from probing.study.summary import StudyOutcome
from probing.tagger.card import enclose_encoder
from probing.tagger.evaluation import evaluate_tagger
from probing.tagger.tagging import tag_file
from probing.tagger.training import train_tagger
from tasks.kinds.kind import write_record
from tasks.kinds.registry import settings_of
from tasks.storage.inputs import reference
from tasks.worker.workspace import Workspace

# A checkpoint copies every file so far, so a quick probe makes none.
_CHECKPOINT_SECONDS = 30


def run_job(workspace: Workspace) -> str:
    """Do the job's work, store its files, and return its outcome as JSON."""
    outcome = work(settings_of(workspace.job.kind, workspace.job.settings), workspace)
    workspace.progress("saving", 0, 1)
    workspace.save_checkpoint()
    return outcome.model_dump_json()


@singledispatch
def work(settings: Settings, workspace: Workspace) -> BaseModel:
    """The files left in `workspace.folder` become the job's artifacts."""
    raise TypeError(f"No work is registered for {type(settings).__name__}.")


@work.register
def _probe(settings: ProbeSettings, workspace: Workspace) -> ProbeOutcome:
    saved_at = time.monotonic()

    def save_now_and_then() -> None:
        nonlocal saved_at
        if time.monotonic() - saved_at >= _CHECKPOINT_SECONDS:
            workspace.save_checkpoint()
            saved_at = time.monotonic()

    workspace.restore_checkpoint()
    return run_probe(
        settings.with_inputs(workspace.locate),
        workspace.folder,
        workspace.progress,
        allow_pickle=workspace.allow_pickle,
        treebank_name=workspace.upload_name(settings.treebank),
        as_requested=settings,
        checkpoint=save_now_and_then,
    )


@work.register
def _summarise(settings: StudySettings, workspace: Workspace) -> StudyOutcome:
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


@work.register
def _train(settings: TaggerSettings, workspace: Workspace) -> TaggerOutcome:
    workspace.restore_checkpoint()
    if (workspace.folder / RESULT_FILE).exists():
        # An earlier attempt stored everything, and died before it could report success.
        return TaggerOutcome.model_validate_json((workspace.folder / RESULT_FILE).read_bytes())
    outcome = train_tagger(
        settings.with_inputs(workspace.locate),
        workspace.folder,
        workspace.progress,
        allow_pickle=workspace.allow_pickle,
        on_checkpoint=workspace.save_checkpoint,
    )
    if settings.encoder and reference(Input("encoder", settings.encoder, Role.MODEL)):
        # Where an upload lay on this worker is of no use to the next.
        enclose_encoder(workspace.folder)
    outcome = outcome.model_copy(update={"settings": settings})
    write_record(workspace.folder / RESULT_FILE, outcome)
    return outcome


@work.register
def _evaluate(settings: EvaluationSettings, workspace: Workspace) -> EvaluationOutcome:
    located = settings.with_inputs(workspace.locate)
    outcome = evaluate_tagger(located, workspace.progress, allow_pickle=workspace.allow_pickle)
    outcome = outcome.model_copy(update={"settings": settings})
    write_record(workspace.folder / RESULT_FILE, outcome)
    return outcome


@work.register
def _tag(settings: TaggingSettings, workspace: Workspace) -> TaggingOutcome:
    located = settings.with_inputs(workspace.locate)
    with (workspace.folder / TAGGED_FILE).open("w", encoding="utf-8") as output:
        outcome = tag_file(located, output, workspace.progress, allow_pickle=workspace.allow_pickle)
    return outcome.model_copy(update={"settings": settings})
