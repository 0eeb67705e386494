"""What each kind of job does. This loads torch, so only the runner and local runs import it."""

from dataclasses import replace
from functools import singledispatch
from pathlib import Path

from pydantic import BaseModel

from probing.data.new_text import spans_in_file
from probing.edit.patching import patch_sites
from probing.edit.steering import steer
from probing.encoders.encoder import Encoder
from probing.errors import DimprobeError, blaming
from probing.io.disk import write_record
from probing.prediction import predict
from probing.report.card_files import write_cards
from probing.report.figures.tagger import draw_tagger
from probing.report.patch_report import write_patch_files
from probing.report.rows import prediction_rows, write_csv
from probing.report.steer.files import write_steering_files
from probing.report.stored import read_summary
from probing.resolve.cards import stored_cards
from probing.resolve.patch import resolve_patching
from probing.resolve.probe import card_corpus
from probing.resolve.result import (
    FittedResult,
    Origin,
    choose_results,
    load_results,
    probed_encoder,
    with_sae_at,
)
from probing.resolve.steer import resolve_sweep, result_to_steer, steerable_of
from probing.schema.applications import MAX_PREDICTIONS, ApplyOutcome, ApplySettings
from probing.schema.cards import CardsOutcome, CardsSettings
from probing.schema.fields import Input, Role, Settings
from probing.schema.patches import PatchOutcome, PatchSettings
from probing.schema.probe_request import ProbeSettings
from probing.schema.steering import SteerOutcome, SteerSettings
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
from probing.studies.request import StudySettings
from probing.studies.summary import StudyOutcome
from probing.tagger.card import enclose_encoder
from probing.tagger.evaluation import evaluate_tagger
from probing.tagger.tagging import tag_file
from probing.tagger.training import train_tagger
from tasks.storage.inputs import reference
from tasks.worker.probe_work import probe
from tasks.worker.study_work import summarise
from tasks.worker.workspace import Workspace


@singledispatch
def work(settings: Settings, workspace: Workspace) -> BaseModel:
    """The files left in `workspace.folder` become the job's artifacts."""
    raise TypeError(f"No work is registered for {type(settings).__name__}.")


work.register(probe)


@work.register
def _apply(settings: ApplySettings, workspace: Workspace) -> ApplyOutcome:
    located = settings.with_inputs(workspace.locate)
    with blaming("result", (None,)):
        results = choose_results(
            load_results(Path(located.result).expanduser()), settings.attributes, settings.layers
        )
    spans = spans_in_file(located.file, results[0].unit, settings.text_column, results[0].text_column)
    if len(spans) * len(results) > MAX_PREDICTIONS:
        raise DimprobeError(
            f"{len(spans):,} {results[0].unit}s and {len(results)} results make more than the "
            f"{MAX_PREDICTIONS:,} predictions that a job holds. Choose attributes or layers, "
            "split the file, or use probing.load in Python.",
            field="file",
        )
    results, encoder, doubts = _with_their_model(results, located.model, workspace)
    predictions, notes = predict(results, encoder, spans, workspace.progress)
    write_csv(workspace.folder / "predictions.csv", prediction_rows(predictions, results[0].unit))
    return ApplyOutcome(
        settings=settings, predictions=predictions, unit=results[0].unit, notes=doubts + notes
    )


@work.register
def _steer(settings: SteerSettings, workspace: Workspace) -> SteerOutcome:
    located = settings.with_inputs(workspace.locate)
    with blaming("result", (None,)):
        result = result_to_steer(load_results(Path(located.result).expanduser()), settings)
    (result,), encoder, doubts = _with_their_model([result], located.model, workspace)
    sweep = resolve_sweep(steerable_of(result, encoder, settings), located, workspace.loader, doubts)
    outcome, vectors = steer(sweep, settings, workspace.progress)
    workspace.announce(outcome)
    write_steering_files(outcome, vectors, workspace.folder)
    return outcome


@work.register
def _cards(settings: CardsSettings, workspace: Workspace) -> CardsOutcome:
    located = settings.with_inputs(workspace.locate)
    folder = Path(located.result).expanduser()
    with blaming("result", (None,)):
        results = choose_results(load_results(folder), settings.attributes, settings.layers)
        job, summary = reference(Input("result", settings.result, Role.RESULT)), read_summary(folder)
    # The first release kept a request in the job table alone.
    stored = summary.settings if summary else job and workspace.request_of(job)
    request = stored if isinstance(stored, ProbeSettings) else None
    model = located.model or workspace.locate(Input("result", results[0].model, Role.MODEL))
    if request:
        # What the request names is guarded again, unless it is given anew or not needed.
        spared = {"model", "card_corpus", *["treebank"] * bool(located.dataset)}
        request = request.with_inputs(
            lambda named: named.text if named.field in spared else workspace.locate(named)
        )
    origin = Origin(request, model, workspace.loader, bool(located.model), located.dataset)
    results = with_sae_at(results, lambda sae: workspace.locate(Input("result", sae, Role.SAE)))
    cards, notes = stored_cards(results, origin, card_corpus(located.card_corpus, results[0].text_column))
    outcome = CardsOutcome(settings=settings, results=cards, notes=notes)
    workspace.announce(outcome)
    write_cards(cards, notes, settings.model_dump(mode="json"), workspace.folder)
    return outcome


def _with_their_model(
    results: list[FittedResult], substitute: str | None, workspace: Workspace
) -> tuple[list[FittedResult], Encoder, list[str]]:
    """What a stored result names is guarded like what a request does."""
    results = with_sae_at(results, lambda sae: workspace.locate(Input("result", sae, Role.SAE)))
    model = substitute or workspace.locate(Input("result", results[0].model, Role.MODEL))
    return results, *probed_encoder(results[0], workspace.loader, model, substitute=bool(substitute))


@work.register
def _patch(settings: PatchSettings, workspace: Workspace) -> PatchOutcome:
    patching = resolve_patching(settings.with_inputs(workspace.locate), workspace.loader)
    named = replace(patching, name=workspace.upload_name(settings.pairs) or patching.name)
    outcome = patch_sites(named, settings, workspace.progress)
    workspace.announce(outcome)
    write_patch_files(outcome, workspace.folder)
    return outcome


@work.register
def _summarise(settings: StudySettings, workspace: Workspace) -> StudyOutcome:
    return summarise(settings, workspace)


@work.register
def _train(settings: TaggerSettings, workspace: Workspace) -> TaggerOutcome:
    workspace.restore_checkpoint()
    if (workspace.folder / RESULT_FILE).exists():
        # An earlier attempt stored everything, and died before it could report success.
        return TaggerOutcome.model_validate_json((workspace.folder / RESULT_FILE).read_bytes())
    outcome = train_tagger(
        settings.with_inputs(workspace.locate),
        workspace.folder,
        workspace.loader.open,
        workspace.progress,
        on_checkpoint=workspace.save_checkpoint,
    )
    draw_tagger(outcome, workspace.folder)
    if settings.encoder and reference(Input("encoder", settings.encoder, Role.MODEL)):
        # Where an upload lay on this worker is of no use to the next.
        enclose_encoder(workspace.folder)
    outcome = outcome.model_copy(update={"settings": settings})
    write_record(workspace.folder / RESULT_FILE, outcome)
    return outcome


@work.register
def _evaluate(settings: EvaluationSettings, workspace: Workspace) -> EvaluationOutcome:
    located = settings.with_inputs(workspace.locate)
    outcome = evaluate_tagger(located, workspace.loader.open, workspace.progress)
    outcome = outcome.model_copy(update={"settings": settings})
    write_record(workspace.folder / RESULT_FILE, outcome)
    return outcome


@work.register
def _tag(settings: TaggingSettings, workspace: Workspace) -> TaggingOutcome:
    located = settings.with_inputs(workspace.locate)
    with (workspace.folder / TAGGED_FILE).open("w", encoding="utf-8") as output:
        outcome = tag_file(located, output, workspace.loader.open, workspace.progress)
    return outcome.model_copy(update={"settings": settings})
