"""Dataset → encoder → features → probe → checks and cards. It neither writes files, nor resumes, nor draws."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from typing import Any

from probing.card_maker import brief_cards, cards_of
from probing.checks.finding import Finding
from probing.checks.rounds import Probed
from probing.checks.suite import Checks, Search, checked
from probing.data.dataset import Dataset, Task, pooled_spans
from probing.data.eligibility import Eligibility, build_tasks, rare_examples, skipped_attributes
from probing.data.inputs import Inputs
from probing.data.splitting import thinned
from probing.encoders.encoder import Encoder, Layout, Site, missing_from
from probing.encoders.reader import Reader
from probing.encoders.sae.files import revision_of
from probing.errors import DimprobeError
from probing.io.disk import digest_of
from probing.outcomes.probe import ProbeOutcome
from probing.probe.numbers.fitting import extremes
from probing.probe.prefilter import SHORTLIST
from probing.progress import Progress, in_parts, no_progress
from probing.schema.probe_request import ProbeOptions, ProbeSettings
from probing.schema.results import Folds, Result, SaeUse, Software
from probing.stats.aggregates import dimensions_to_reach
from probing.wording import counted_as, listing

# The paper's estimators see every column of a joint search up to this width, where one covariance takes 1.2 GB.
_WIDEST_GAUSSIAN = 12_288


@dataclass(frozen=True)
class Experiment:
    """A request, resolved."""

    dataset: Dataset
    wanted: Eligibility
    encoder: Encoder
    model: str
    """What results call the encoder."""
    sites: Sequence[Site]
    options: ProbeOptions
    checks: Checks = Checks()  # noqa: RUF009 (frozen)
    plot_pairs: Sequence[tuple[int | str, int | str]] = ()
    train_share: float = 1.0
    joint: bool = False
    """Whether one selection is made from all the sites, and not one from each."""
    cards: bool = False
    card_corpus: Inputs | None = None
    origin: Mapping[str, Any] = field(default_factory=dict)
    """Fields that every result records as they are."""

    def tasks(self) -> list[Task]:
        whole = build_tasks(self.dataset, self.wanted)
        return [thinned(task, self.dataset, self.train_share, self.checks.seed) for task in whole]

    def outcome(self, shown: ProbeSettings, results: list[Result]) -> ProbeOutcome:
        left_out = skipped_attributes(self.dataset, self.wanted)
        rare, notes = rare_examples(self.dataset, self.wanted)
        return ProbeOutcome(
            settings=shown,
            results=results,
            unit=self.dataset.unit,
            skipped={**self.dataset.skipped, **rare},
            skipped_attributes=left_out,
            notes=[*self.dataset.notes, *notes, *(f"Skipped: {reason}" for reason in left_out.values())],
        )


def embed(
    experiment: Experiment, progress: Progress = no_progress, always_keep: Iterable[int] = ()
) -> tuple[Experiment, list[Search]]:
    """Compute the vectors. Returns the experiment without the spans that have none, and its searches.

    The prefilter never drops the dimensions in `always_keep`.
    """
    encoder, spans, checks = experiment.encoder, experiment.dataset.spans, experiment.checks
    if not experiment.sites:
        return experiment, []
    untrained = encoder.untrained(checks.seed) if "untrained" in checks.controls else None
    widest = SHORTLIST if experiment.options.estimator == "blend" else _WIDEST_GAUSSIAN
    searched = [experiment.sites] if experiment.joint else [[site] for site in experiment.sites]
    reader = Reader(encoder, spans, searched, widest, progress)
    named = [*always_keep, *_named_dimensions(experiment, reader.layouts)]
    experiment = replace(experiment, dataset=experiment.dataset.without_spans(*reader.without_vectors()))
    if not (tasks := experiment.tasks()):
        return experiment, []
    variants = [variant for task in tasks for variant in checks.variants(task, experiment.dataset)]
    searches = [
        Search(features)
        for features in reader.features(tasks + variants, named, experiment.options.k, checks.seed)
    ]
    if untrained:
        controls = Reader(untrained, spans, searched, widest, progress).features(
            tasks + [fold for task in tasks for fold in checks.rounds(task, experiment.dataset).folds],
            (),
            experiment.options.k,
            checks.seed,
        )
        searches = [
            replace(search, untrained=control) for search, control in zip(searches, controls, strict=True)
        ]
    notes = dict.fromkeys(note for search in searches for note in search.features.vectors.notes)
    notes |= dict.fromkeys(note for task in tasks for note in checks.notes(task, experiment.dataset))
    return replace(experiment, dataset=experiment.dataset.noting(*notes)), searches


def findings(
    experiment: Experiment,
    searches: Sequence[Search],
    progress: Progress = no_progress,
    skip: Container[tuple[str, int]] = (),
) -> Iterator[Finding]:
    """A finding for each attribute and search, except the (attribute, layer) pairs in `skip`."""
    dataset, options, checks = experiment.dataset, experiment.options, experiment.checks
    tasks = experiment.tasks()
    in_rounds = [checks.rounds(task, dataset) for task in tasks]
    pairs = list(product(zip(in_rounds, _folder_names(tasks), strict=True), searches))
    for ((rounds, name), search), part in zip(pairs, in_parts(progress, "probing", len(pairs)), strict=True):
        features, layout = search.features, search.features.layout
        if (rounds.task.attribute, layout.sites[-1].layer) in skip:
            continue
        selecting, checking = in_parts(part, "probing", 2)
        fitted, recurrence = rounds.select(features, options, selecting)
        probed = Probed(dataset, rounds, features, options, fitted, checks.bootstrap, checks.seed)
        result, direction = checked(
            _describe(probed, experiment, name, recurrence), probed, checks, search, checking
        )
        checking("checking", 1, 1)
        result = result.model_copy(
            update={"cards": brief_cards(result, rounds.task, fitted.splits, layout, dataset.spans)}
        )
        experiment.encoder.check_unchanged()
        found = ([layout.find(each) for each in pair] for pair in experiment.plot_pairs)
        yield Finding.of(
            result, probed, direction, [(x, y) for x, y in found if x is not None and y is not None]
        )


def with_cards(
    experiment: Experiment, searches: Sequence[Search], results: Sequence[Result], progress: Progress
) -> list[Result]:
    """The results with full cards. They are made together, so that the model rereads each text only once."""
    if not (experiment.cards and results):
        return list(results)
    tasks = {task.attribute: task for task in experiment.tasks()}
    features = {search.features.layout.sites[-1].layer: search.features for search in searches}
    probes = [(result, tasks[result.attribute], features[result.layer]) for result in results]
    cards = cards_of(probes, experiment.encoder, experiment.dataset.spans, experiment.card_corpus, progress)
    return [result.model_copy(update={"cards": own}) for result, own in zip(results, cards, strict=True)]


def _named_dimensions(experiment: Experiment, layouts: list[Layout]) -> list[int]:
    """The dimensions that the request names. A number must exist in every search, and a name in at least one."""
    for option, groups in (
        ("given_dimensions", [(each,) for each in experiment.checks.given_dimensions]),
        ("plot_pairs", experiment.plot_pairs),
    ):
        for group in groups:
            needed = all if all(isinstance(each, int) for each in group) else any
            if not needed(None not in map(layout.find, group) for layout in layouts):
                raise DimprobeError(
                    f"{option} {missing_from(layouts, group, experiment.model)}", field=option
                )
    for layout in layouts:
        given = [each for each in map(layout.find, experiment.checks.given_dimensions) if each is not None]
        if len(set(given)) < len(given):
            raise DimprobeError(
                "A dimension is given by both its number and its name. List it once.",
                field="given_dimensions",
            )
    named = chain(experiment.checks.given_dimensions, *experiment.plot_pairs)
    return [each for each in map(layouts[0].find, named) if each is not None]


def _folder_names(tasks: list[Task]) -> list[str]:
    """A safe folder name for each task: its attribute's ASCII letters and digits, numbered if two clash."""
    names: dict[str, str] = {}
    for task in tasks:
        name = re.sub(r"[^A-Za-z0-9]+", "_", task.attribute).strip("_")[:60] or "attribute"
        name = f"{name}.{len(names)}" if name.lower() in names else name
        names[name.lower()] = name
    return list(names.values())


def _describe(probed: Probed, experiment: Experiment, name: str, recurrence: list[float]) -> Result:
    dataset, splits, fitted = probed.dataset, probed.splits, probed.fitted
    layout, coverage = probed.features.layout, probed.features.vectors.coverage
    site, explained, is_joint = layout.sites[-1], coverage.explained_variance, len(layout.sites) > 1
    saes = [each.sae for each in layout.sites if each.sae]
    sae = (
        SaeUse(name=saes[0].name, revision=revision_of(saes), explained_variance=explained) if saes else None
    )
    scored, folds = probed.rounds.scored.spans, len(probed.rounds.folds)
    return Result(
        dataset=dataset.name,
        language=dataset.language,
        model=experiment.model,
        model_revision=experiment.encoder.revision,
        data_hash=dataset.digest,
        test_hash=digest_of(scored.tolist()),
        software=Software.here("cuda" if "cuda" in (coverage.device, fitted.model.device) else "cpu"),
        model_labelled=dataset.model_labelled,
        unit=dataset.unit,
        text_column=dataset.text_column,
        attribute=probed.task.attribute,
        layer=site.layer,
        layer_widths={each.layer: width for each, width in layout.widths.items()} if is_joint else {},
        shortlist=splits.train.shortlist.size if splits.train.shortlist else None,
        site=site.component,
        sae=sae,
        **experiment.encoder.recorded(),
        **experiment.origin,
        train_share=experiment.train_share,
        values=splits.target.values,
        tokens={part.name: len(part) for part in splits.parts},
        width=layout.width,
        constant_dimensions=splits.train.constant_dimensions,
        estimator=probed.options.estimator,
        fitted={**fitted.model.settings, "temperature": fitted.probe.temperature},
        dimensions=fitted.dimensions,
        dimension_names=layout.names(fitted.dimensions),
        curves=fitted.curves,
        folds=Folds(count=folds, examples=len(scored), recurrence=recurrence) if folds else None,
        **splits.target.details(fitted),
        dimensions_to_reach=dimensions_to_reach(fitted.curves),
        warnings=[
            *dataset.warnings,
            *_extreme_rows(probed.task, dataset),
            *splits.target.cautions(fitted, probed.options),
        ],
        folder=f"{name}-joint" if is_joint else f"{name}-layer{site.layer}",
    )


def _extreme_rows(task: Task, dataset: Dataset) -> Iterator[str]:
    examples = pooled_spans(task.parts)
    if examples.numbers is not None and len(far := extremes(examples.numbers)):
        ids = (dataset.text_ids[text] for text in dataset.spans.input_of(examples.spans[far]))
        rows = [f"{row} ({number:.15g})" for row, number in zip(ids, examples.numbers[far], strict=True)]
        yield (
            f"Most of the variance of {task.attribute} comes from {counted_as(len(far), 'label')}, in row "
            f"{listing(rows, 5)}, counted from the first example. R² rests on those, so the verdict goes by Spearman's "
            "ρ. If they are totals or codes for no answer, blank them."
        )
