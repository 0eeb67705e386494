"""A probe's work. Up to its answer it loads only what selection needs, since somebody may be waiting."""

import shutil
import time
from dataclasses import replace
from pathlib import Path

from probing.checks.finding import Finding
from probing.data.dataset import Dataset
from probing.data.eligibility import build_tasks
from probing.io.disk import write_record
from probing.pipeline import Experiment, embed, findings, with_cards
from probing.report.result_folder import write_finding, write_outcome
from probing.report.stored import UNDRAWN_FILE
from probing.resolve.loader import prepare_dataset
from probing.resolve.probe import resolve
from probing.resolve.study import Survey
from probing.schema.plots import Undrawn
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import ProbeOutcome, Result
from probing.studies.request import StudySettings
from tasks.worker.workspace import Workspace

# A checkpoint is how results reach MLflow early. It copies every file so far, so it gets a share of the time.
_CHECKPOINT_SECONDS = 3
_WORK_PER_CHECKPOINT = 20
_AWAITED_SECONDS = 60
"""For how long an answer that somebody waits for goes before the first checkpoint and its figures."""
_surveyed: dict[str, Survey] = {}
"""By the study's id, so that a process reads a study's datasets once and not for each probe."""


def probe(settings: ProbeSettings, workspace: Workspace) -> ProbeOutcome:
    """An attempt keeps the results that an earlier one saved."""
    experiment = resolve(settings.with_inputs(workspace.locate), workspace.loader)
    # Results show the request, not where its uploads lie on this machine.
    dataset = replace(
        experiment.dataset, name=workspace.upload_name(settings.dataset) or experiment.dataset.name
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
    experiment, searches = embed(_within_study(experiment, settings, workspace), workspace.progress)

    workspace.restore_checkpoint()
    order = [task.attribute for task in build_tasks(experiment.dataset, experiment.wanted)]
    results, unwritten = _finished(workspace.folder, experiment), []
    save_at = time.monotonic() + (_AWAITED_SECONDS if workspace.is_awaited else _CHECKPOINT_SECONDS)
    for finding in findings(
        experiment, searches, workspace.progress, skip={(each.attribute, each.layer) for each in results}
    ):
        unwritten.append(finding)
        results.append(finding.result)
        if time.monotonic() >= save_at and len(results) < len(order) * len(searches):
            _write_so_far(unwritten, workspace)
            now = time.monotonic()
            workspace.save_checkpoint()
            save_at = now + max(_CHECKPOINT_SECONDS, _WORK_PER_CHECKPOINT * (time.monotonic() - now))

    results.sort(key=lambda result: (order.index(result.attribute), result.layer))
    outcome = experiment.outcome(settings, results)
    workspace.announce(outcome)
    if experiment.cards:  # A terminal does not show them, so its answer need not wait.
        results = with_cards(experiment, searches, results, workspace.progress)
        outcome = outcome.model_copy(update={"results": results})
        workspace.announce(outcome)
    _write_the_rest(outcome, unwritten, workspace)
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


def _write_so_far(unwritten: list[Finding], workspace: Workspace) -> None:
    """With the figures, since a result's run in MLflow is filled only once."""
    from probing.report.probe.drawing import draw_result  # noqa: PLC0415 (Matplotlib)

    for finding in unwritten:
        write_finding(finding, workspace.folder)
        draw_result(finding.result, finding.plots, workspace.folder / finding.result.folder)
    unwritten.clear()


def _write_the_rest(outcome: ProbeOutcome, unwritten: list[Finding], workspace: Workspace) -> None:
    for finding in unwritten:
        write_finding(finding, workspace.folder)
    write_outcome(outcome, workspace.folder)
    plots = {finding.result.folder: finding.plots for finding in unwritten}
    if workspace.draws_later:
        write_record(workspace.folder / UNDRAWN_FILE, Undrawn(plots=plots))
        return
    from probing.report.probe.drawing import draw_probe  # noqa: PLC0415 (Matplotlib)

    draw_probe(outcome, plots, workspace.folder)


def _within_study(experiment: Experiment, settings: ProbeSettings, workspace: Workspace) -> Experiment:
    """The experiment on the values that its study's probes share, if it belongs to a study."""
    if not (parent := workspace.parent()):
        return experiment

    def read(request: ProbeSettings) -> Dataset:
        dataset = prepare_dataset(request.with_inputs(workspace.locate), workspace.loader)
        return replace(dataset, name=workspace.upload_name(request.dataset) or dataset.name)

    survey = _surveyed.get(parent.id) or Survey.of(
        StudySettings.model_validate(parent.settings), read, workspace.progress
    )
    if survey.is_complete:  # Otherwise a dataset may be mended before a retry.
        _surveyed.clear()
        _surveyed[parent.id] = survey
    return survey.narrowed(experiment, settings)
