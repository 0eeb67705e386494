"""The work that spans a study's probes: agreeing on their values beforehand, and comparing them afterwards."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from probing.checks.probed import splits_of
from probing.errors import DimprobeError
from probing.pipeline import Experiment, embed
from probing.preparation import prepare_dataset
from probing.probe.estimator import DimensionProbe
from probing.report.study_report import write_study_files
from probing.requested_data import eligibility_of
from probing.resolving import resolve
from probing.schema.probe_request import MBERT, CorpusSettings, ProbeSettings
from probing.schema.results import ProbeOutcome
from probing.stats.aggregates import group_by
from probing.study.sharing import Offer, check_names, shared_values
from probing.study.study_request import StudySettings
from probing.study.summary import StudyOutcome, StudyResult, Transfer, combine_runs
from probing.study.transfer import transfers
from tasks.job import Job
from tasks.worker.workspace import Workspace

_CORPUS = set(CorpusSettings.model_fields) - {"seed"}
_surveyed: dict[str, list[Offer]] = {}
"""By the study's id, so that a process reads a study's datasets once and not for each probe."""


def within_study(experiment: Experiment, settings: ProbeSettings, workspace: Workspace) -> Experiment:
    """The experiment on the values that its study's probes share, if it belongs to a study."""
    if not (parent := workspace.parent()):
        return experiment
    study = StudySettings.model_validate(parent.settings)
    if not (study.shares_values or study.attributes or study.values):
        return experiment
    offers = _surveyed.get(parent.id) or _survey(study, workspace)
    # A dataset that cannot be read may be mended before a retry, and may have what the others lack.
    if len(offers) == len({(each.treebank_name, each.settings.seed) for each in study.named_members()}):
        _surveyed.clear()
        _surveyed[parent.id] = offers
        check_names(offers)
    if not study.shares_values:
        return experiment
    shared = shared_values(offers, _corpus(settings))
    notes = [
        f"{task.attribute} is probed on the values that the study's probes share: {', '.join(kept)}. "
        f"Left out: {', '.join(sorted({*task.values} - {*kept}))}."
        for task in experiment.tasks()
        if {*(kept := shared.get(task.attribute, task.values))} < {*task.values}
    ]
    wanted = replace(experiment.wanted, shared=shared)
    return replace(experiment, wanted=wanted, dataset=experiment.dataset.noting(*notes))


def _corpus(settings: ProbeSettings) -> str:
    return settings.model_dump_json(include=_CORPUS)


def _survey(study: StudySettings, workspace: Workspace) -> list[Offer]:
    """Without the models. A dataset that cannot be read is left to fail its own probes."""
    requests = {(each.treebank_name, each.settings.seed): each.settings for each in study.named_members()}
    offers = []
    for done, request in enumerate(requests.values()):
        workspace.progress("reading the study's datasets", done, len(requests))
        light = request.model_copy(update={"model": MBERT, "sae": None, "long_sentences": "window"})
        with suppress(DimprobeError):
            dataset = prepare_dataset(light.with_inputs(workspace.locate), workspace.loader)
            dataset = replace(dataset, name=workspace.upload_name(request.dataset) or dataset.name)
            offers.append(Offer.of(_corpus(request), dataset, eligibility_of(request)))
    return offers


def summarise(settings: StudySettings, workspace: Workspace) -> StudyOutcome:
    members = workspace.members()
    jobs = [job for job, _ in members]
    runs = [
        ProbeOutcome.model_validate_json(outcome) if outcome else job.error or "It was cancelled."
        for job, outcome in members
    ]
    if not any(outcome for _, outcome in members):
        raise DimprobeError(
            f"None of the study's {len(runs)} probes succeeded. The first: {runs[0]}",
            field=jobs[0].error_field,
        )
    study = combine_runs(settings, runs)
    if not study.results:
        reasons = dict.fromkeys(each.reason for each in (*study.summary.failed, *study.summary.skipped))
        raise DimprobeError(f"The study has no results. {' '.join([*reasons][-5:])}", field="attributes")
    if settings.transfer:
        summary = study.summary.model_copy(update={"transfers": list(_transfers(study, jobs, workspace))})
        study = study.model_copy(update={"summary": summary})

    def read_artifact(member: int, name: str) -> bytes:
        return (workspace.fetch(jobs[member].id) / name).read_bytes()

    write_study_files(study, workspace.folder, read_artifact, workspace.progress)
    return study


def _transfers(study: StudyOutcome, jobs: list[Job], workspace: Workspace) -> Iterator[Transfer]:
    """A target at a time, so that only one dataset's vectors are open. The cache has them."""
    requests = study.settings.members()
    peers = group_by(study.results, lambda each: (each.space, each.attribute, each.seed))

    def fitted(result: StudyResult) -> tuple[StudyResult, DimensionProbe]:
        folder = workspace.fetch(jobs[result.member].id) / result.folder
        return result, DimensionProbe.load(folder / "probe.safetensors")

    targets = [each for group in peers.values() if len(group) > 1 for each in group]
    by_member = group_by(targets, lambda each: each.member)
    for done, (member, results) in enumerate(by_member.items()):
        experiment = resolve(requests[member].with_inputs(workspace.locate), workspace.loader)
        wanted = replace(experiment.wanted, shared={each.attribute: each.values for each in results})
        experiment, vectors = embed(replace(experiment, wanted=wanted), workspace.progress)
        dataset = experiment.dataset
        if (dataset.digest, experiment.encoder.revision) != (results[0].data_hash, results[0].model_revision):
            raise DimprobeError(
                f"{results[0].treebank_name} or {results[0].series} has changed since it was probed. "
                "Run the study again."
            )
        tasks = {task.attribute: task for task in experiment.tasks()}
        sites = {site.layer: site for site in experiment.sites}
        for target in results:
            workspace.progress("scoring transfer", done, len(by_member))
            task, group = tasks[target.attribute], peers[target.space, target.attribute, target.seed]
            yield from transfers(
                (fitted(source) for source in group if source is not target),
                target,
                splits_of(task, vectors.probed, sites[target.layer]),
                dataset.group_of(task.test.spans),
                experiment.probe,
                experiment.checks.bootstrap,
            )
