"""The tagger's operations. They write into a job's folder as they go, so they are not in the library."""

from probing.outcomes.tagger import EvaluationOutcome, TaggerOutcome, TaggingOutcome
from probing.schema.fields import Input, Role
from probing.schema.tagger_jobs import (
    RESULT_FILE,
    TAGGED_FILE,
    EvaluationSettings,
    TaggerSettings,
    TaggingSettings,
)
from probing.tagger.card import enclose_encoder
from probing.tagger.evaluation import evaluate_tagger
from probing.tagger.figures import draw_tagger
from probing.tagger.tagging import tag_file
from probing.tagger.training import train_tagger
from tasks.storage.inputs import reference
from tasks.worker.workspace import Workspace


def train(settings: TaggerSettings, workspace: Workspace) -> TaggerOutcome:
    workspace.restore_checkpoint()
    if (workspace.folder / RESULT_FILE).exists():
        # An earlier attempt stored everything, and died before it could report success.
        return TaggerOutcome.model_validate_json((workspace.folder / RESULT_FILE).read_bytes())
    outcome = train_tagger(
        settings.with_inputs(workspace.locate),
        workspace.folder,
        workspace.open,
        workspace.progress,
        on_checkpoint=workspace.save_checkpoint,
    )
    draw_tagger(outcome, workspace.folder)
    if settings.encoder and reference(Input("encoder", settings.encoder, Role.MODEL)):
        # The tagger takes a copy, since the next worker will keep the upload in another place.
        enclose_encoder(workspace.folder)
    return outcome.model_copy(update={"settings": settings})


def evaluate(settings: EvaluationSettings, workspace: Workspace) -> EvaluationOutcome:
    located = settings.with_inputs(workspace.locate)
    outcome = evaluate_tagger(located, workspace.open, workspace.progress)
    return outcome.model_copy(update={"settings": settings})


def tag(settings: TaggingSettings, workspace: Workspace) -> TaggingOutcome:
    located = settings.with_inputs(workspace.locate)
    with (workspace.folder / TAGGED_FILE).open("w", encoding="utf-8") as output:
        outcome = tag_file(located, output, workspace.open, workspace.progress)
    return outcome.model_copy(update={"settings": settings})
