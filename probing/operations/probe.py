"""Probing a dataset, and finding out first what it offers."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Self

from probing.card_maker import check_corpus
from probing.checks.finding import Finding
from probing.checks.suite import Checks
from probing.data.dataset import Dataset
from probing.data.eligibility import build_tasks
from probing.data.reading import eligibility_of
from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.operations.inputs import card_corpus, open_model, prepare_dataset
from probing.outcomes.probe import ProbeOutcome, write_results
from probing.pipeline import Experiment, embed, findings, with_cards
from probing.progress import Progress
from probing.schema.probe_request import MBERT, CorpusSettings, ProbeSettings
from probing.schema.results import Result
from probing.studies.request import StudySettings
from probing.studies.sharing import Offer, check_names, shared_values

_CORPUS = set(CorpusSettings.model_fields) - {"seed"}


@dataclass(frozen=True)
class Survey:
    """What each of a study's datasets could be probed for."""

    study: StudySettings
    offers: list[Offer]
    is_complete: bool

    @classmethod
    def of(cls, study: StudySettings, read: Callable[[ProbeSettings], Dataset], progress: Progress) -> Self:
        """Read each of the study's datasets, without any model.

        One that cannot be read is left to fail its own probes.
        """
        if not (study.share_values or study.attributes or study.values):
            return cls(study, [], is_complete=True)
        requests = {(each.dataset_name, each.settings.seed): each.settings for each in study.named_members()}
        offers = []
        for done, request in enumerate(requests.values()):
            progress("reading the study's datasets", done, len(requests))
            light = request.model_copy(update={"model": MBERT, "sae": None, "long_sentences": "window"})
            with suppress(DimprobeError):
                offers.append(Offer.of(_corpus(request), read(light), eligibility_of(request)))
        # A dataset that cannot be read may have what the others lack.
        if is_complete := len(offers) == len(requests):
            check_names(offers)
        return cls(study, offers, is_complete)

    def narrowed(self, experiment: Experiment, request: ProbeSettings) -> Experiment:
        """A member's experiment, on the values that the study's probes share."""
        if not self.study.share_values:
            return experiment
        shared = shared_values(self.offers, _corpus(request))
        unshared = {
            task.attribute: sorted({*task.values} - {*kept})
            for task in experiment.tasks()
            if {*(kept := shared.get(task.attribute, task.values))} < {*task.values}
        }
        notes = [
            f"{attribute} is probed on the values that the study's probes share: {', '.join(shared[attribute])}. "
            f"Left out: {', '.join(values)}."
            for attribute, values in unshared.items()
        ]
        return replace(
            experiment,
            wanted=replace(experiment.wanted, shared=shared),
            dataset=experiment.dataset.noting(*notes),
            origin={**experiment.origin, "unshared_values": unshared},
        )


def _corpus(request: ProbeSettings) -> str:
    return request.model_dump_json(include=_CORPUS)


_FOR_CLASSES = {"estimator", "diagonal", "prior_strength", "prior_dof", "criterion", "engine"}

_surveyed: dict[str, Survey] = {}
"""Each study's survey by its id, so that a worker reads a study's datasets once and not for each probe."""


def probe(request: ProbeSettings, context: Context, survey: Survey | None = None) -> ProbeOutcome:
    """Probe a dataset. A member of a study keeps only the values that its `survey` shares, and a job resumes from its
    checkpoint.
    """
    experiment = resolve(request, context)
    if survey := survey or _survey_of_parent(context):
        experiment = survey.narrowed(experiment, request)
    experiment, searches = embed(experiment, context.progress)
    attributes = [task.attribute for task in build_tasks(experiment.dataset, experiment.wanted)]
    results = _resumed(context.restore_checkpoint(), experiment)
    done = {(each.attribute, each.layer) for each in results}

    unwritten: dict[str, Finding] = {}
    for finding in findings(experiment, searches, context.progress, skip=done):
        unwritten[finding.result.folder] = finding
        results.append(finding.result)
        write = partial(write_results, [each.result for each in unwritten.values()], unwritten)
        if len(results) < len(attributes) * len(searches) and context.offer_checkpoint(write):
            unwritten = {}

    results.sort(key=lambda result: (attributes.index(result.attribute), result.layer))
    outcome = experiment.outcome(request, results)
    outcome.findings.update(unwritten)
    context.announce(outcome)  # A terminal shows no cards, so its answer need not wait for them.
    return outcome.model_copy(update={"results": with_cards(experiment, searches, results, context.progress)})


def resolve(asked: ProbeSettings, context: Context) -> Experiment:
    """The experiment that a request asks for. All that can be refused without running the model is refused here."""
    request = asked.with_inputs(context.locate)
    encoder, find_sites, notes = open_model(request, context)
    dataset, wanted = prepare_dataset(request, context, encoder).noting(*notes), eligibility_of(request)
    if (corpus := card_corpus(request.card_corpus, dataset.text_column, context)) is not None:
        check_corpus(corpus, encoder)
    tasks = build_tasks(dataset, wanted)
    for task in tasks:
        if task.is_numeric:
            _refuse_class_options(request, task.attribute)
    # Results name the dataset, the model and the SAE as they were asked for, not by where an upload lies here.
    sites = [
        replace(site, sae=replace(site.sae, name=asked.sae)) if site.sae and asked.sae else site
        for site in (find_sites() if tasks else [])
    ]
    checks = Checks(**{each.name: getattr(request, each.name) for each in fields(Checks)})
    origin = {"job_id": context.job_id, "model_file": context.upload_name(asked.model)}
    return Experiment(
        dataset=replace(dataset, name=context.upload_name(asked.dataset) or dataset.name),
        wanted=wanted,
        encoder=encoder.reading(dataset.spans),
        model=asked.model,
        sites=sites,
        options=request.probe_options(),
        checks=replace(checks, dev_score=request.dev_score or (len(sites) > 1 and not request.joint)),
        plot_pairs=request.plot_pairs,
        joint=request.joint,
        train_share=request.train_share,
        cards=request.cards,
        card_corpus=corpus,
        origin=origin | request.model_dump(include={"seed", "split_by", "lower_bounds"}),
    )


def survey_of(study: StudySettings, context: Context) -> Survey:
    def read(request: ProbeSettings) -> Dataset:
        dataset = prepare_dataset(request.with_inputs(context.locate), context)
        return replace(dataset, name=context.upload_name(request.dataset) or dataset.name)

    return Survey.of(study, read, context.progress)


def _survey_of_parent(context: Context) -> Survey | None:
    if not (parent := context.parent_study()):
        return None
    study_id, study = parent
    survey = _surveyed.get(study_id) or survey_of(study, context)
    # An incomplete survey is not cached, since the dataset that failed may be mended before a retry.
    if survey.is_complete:
        _surveyed.clear()
        _surveyed[study_id] = survey
    return survey


def _resumed(checkpoint: Path | None, experiment: Experiment) -> list[Result]:
    """The results that an earlier attempt saved. They are deleted if the data or the model has changed since."""
    kept = []
    for file in checkpoint.glob("*/result.json") if checkpoint else ():
        result = Result.model_validate_json(file.read_bytes())
        if (result.data_hash, result.model_revision) == (
            experiment.dataset.digest,
            experiment.encoder.revision,
        ):
            kept.append(result)
        else:
            shutil.rmtree(file.parent)
    return kept


def _refuse_class_options(request: ProbeSettings, attribute: str) -> None:
    for option, value in request.model_dump(include=_FOR_CLASSES, exclude_defaults=True).items():
        raise DimprobeError(
            f"{option} ({value}) is for classes, and {attribute} holds numbers. Leave it out.",
            field=option,
        )
