"""What each kind of job does. This loads torch, so only the runner and local runs import it."""

import shutil
import time
from dataclasses import replace
from functools import singledispatch
from pathlib import Path

from pydantic import BaseModel

from probing.data.eligibility import build_tasks
from probing.data.new_text import spans_in_file
from probing.errors import DimprobeError, blaming
from probing.io.disk import write_record
from probing.patching import patch_sites
from probing.pipeline import Experiment, embed, findings
from probing.prediction import choose_results, load_results, predict, probed_encoder, with_sae_at
from probing.report.figures.tagger_figures import draw_tagger
from probing.report.patch_report import write_patch_files
from probing.report.result_folder import write_finding, write_outcome
from probing.report.rows import prediction_rows, to_csv
from probing.resolving import resolve, resolve_patching
from probing.schema.applications import MAX_PREDICTIONS, ApplyOutcome, ApplySettings
from probing.schema.fields import Input, Role, Settings
from probing.schema.patches import PatchOutcome, PatchSettings
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import ProbeOutcome, Result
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
from tasks.kinds.registry import settings_of
from tasks.storage.inputs import reference
from tasks.worker.study_work import summarise, within_study
from tasks.worker.workspace import Workspace

# A checkpoint is how results reach MLflow early. It copies every file so far, so it gets a share of the time.
_CHECKPOINT_SECONDS = 3
_WORK_PER_CHECKPOINT = 20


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
    """An attempt keeps the results that an earlier one saved."""
    experiment = resolve(settings.with_inputs(workspace.locate), workspace.loader)
    # Results show the request, not where its uploads lie on this machine.
    dataset = replace(
        experiment.dataset, name=workspace.upload_name(settings.treebank) or experiment.dataset.name
    )
    sites = [
        replace(site, sae=replace(site.sae, name=settings.sae)) if site.sae and settings.sae else site
        for site in experiment.sites
    ]
    origin = {
        **experiment.origin,
        "job_id": workspace.job.id,
        "model_file": workspace.upload_name(settings.model),
    }
    experiment = replace(experiment, dataset=dataset, model=settings.model, sites=sites, origin=origin)
    experiment, vectors = embed(within_study(experiment, settings, workspace), workspace.progress)

    workspace.restore_checkpoint()
    results, save_at = _finished(workspace.folder, experiment), time.monotonic() + _CHECKPOINT_SECONDS
    for finding in findings(
        experiment, vectors, workspace.progress, skip={(each.attribute, each.layer) for each in results}
    ):
        write_finding(finding, workspace.folder)
        results.append(finding.result)
        if (now := time.monotonic()) >= save_at:
            workspace.save_checkpoint()
            save_at = now + max(_CHECKPOINT_SECONDS, _WORK_PER_CHECKPOINT * (time.monotonic() - now))

    order = [task.attribute for task in build_tasks(experiment.dataset, experiment.wanted)]
    results.sort(key=lambda result: (order.index(result.attribute), result.layer))
    outcome = experiment.outcome(settings, results)
    write_outcome(outcome, workspace.folder)
    return outcome


def _finished(folder: Path, experiment: Experiment) -> list[Result]:
    """What an earlier attempt left. It goes if the data or the model has changed since."""
    kept = []
    for file in folder.glob("*/result.json"):
        result = Result.model_validate_json(file.read_bytes())
        if (result.data_hash, result.model_revision) == (
            experiment.dataset.digest,
            experiment.encoder.revision,
        ):
            kept.append(result)
        else:
            shutil.rmtree(file.parent)
    return kept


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
    # What a stored result names is guarded like what a request does.
    results = with_sae_at(results, lambda sae: workspace.locate(Input("result", sae, Role.SAE)))
    model = located.model or workspace.locate(Input("result", results[0].model, Role.MODEL))
    encoder, doubts = probed_encoder(results[0], workspace.loader, model, substitute=bool(settings.model))
    predictions, notes = predict(results, encoder, spans, workspace.progress)
    (workspace.folder / "predictions.csv").write_text(
        to_csv(prediction_rows(predictions)), encoding="utf-8", newline=""
    )
    return ApplyOutcome(settings=settings, predictions=predictions, notes=doubts + notes)


@work.register
def _patch(settings: PatchSettings, workspace: Workspace) -> PatchOutcome:
    patching = resolve_patching(settings.with_inputs(workspace.locate), workspace.loader)
    named = replace(patching, name=workspace.upload_name(settings.pairs) or patching.name)
    outcome = patch_sites(named, settings, workspace.progress)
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
