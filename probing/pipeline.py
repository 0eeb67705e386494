"""Dataset → encoder at each site → probe → checks. It neither writes files, nor resumes, nor draws."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from probing.checks.finding import Finding
from probing.checks.leading import describe_leading
from probing.checks.precision import exact_sample
from probing.checks.probed import Probed, splits_of
from probing.checks.suite import Checks, Embedded, checked
from probing.data.dataset import Dataset, Task
from probing.data.eligibility import Eligibility, build_tasks, skipped_attributes
from probing.data.splitting import thinned
from probing.encoders.cache.filling import cached_vectors
from probing.encoders.encoder import NO_VECTOR, Coverage, Encoder, Site, Vectors
from probing.errors import DimprobeError
from probing.io.disk import digest_of
from probing.probe.selection import select
from probing.progress import Progress, in_parts, no_progress
from probing.schema.probe_options import ProbeOptions
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import ProbeOutcome, Result, SaeUse, Software
from probing.stats.aggregates import dimensions_to_reach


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
    plot_pairs: Sequence[tuple[int, int]] = ()
    train_share: float = 1.0
    origin: Mapping[str, Any] = field(default_factory=dict)
    """Fields that every result records as they are."""

    def tasks(self) -> list[Task]:
        whole = build_tasks(self.dataset, self.wanted)
        return [thinned(task, self.dataset, self.train_share, self.checks.seed) for task in whole]

    def outcome(self, shown: ProbeSettings, results: list[Result]) -> ProbeOutcome:
        left_out = skipped_attributes(self.dataset, self.wanted)
        return ProbeOutcome(
            settings=shown,
            results=results,
            unit=self.dataset.unit,
            skipped=dict(self.dataset.skipped),
            skipped_attributes=left_out,
            notes=[*self.dataset.notes, *(f"Skipped: {reason}" for reason in left_out.values())],
        )


def embed(experiment: Experiment, progress: Progress = no_progress) -> tuple[Experiment, Embedded]:
    """The experiment without the spans that have no vector, and all the vectors that it needs."""
    dataset, encoder, sites, checks = (
        experiment.dataset,
        experiment.encoder,
        experiment.sites,
        experiment.checks,
    )
    if not sites:
        return experiment, Embedded(Vectors({}, Coverage(np.arange(0))))
    untrained = encoder.untrained(checks.seed) if "untrained" in checks.controls else None
    vectors = cached_vectors(encoder, dataset.spans, sites, progress)
    _check_named_dimensions(experiment, min(array.shape[1] for array in vectors.at.values()))
    dataset = dataset.noting(*vectors.notes).without_spans(
        vectors.row_of_span == NO_VECTOR, vectors.coverage.missing_reason
    )
    exact = encoder.in_float32()
    return replace(experiment, dataset=dataset), Embedded(
        vectors,
        cached_vectors(untrained, dataset.spans, sites, progress) if untrained else None,
        exact_sample(exact, dataset.spans, sites, checks.seed, progress) if exact else None,
    )


def findings(
    experiment: Experiment,
    vectors: Embedded,
    progress: Progress = no_progress,
    skip: Container[tuple[str, int]] = (),
) -> Iterator[Finding]:
    """One for each attribute and site, but for the attributes and layers in `skip`."""
    dataset, options, checks = experiment.dataset, experiment.options, experiment.checks
    tasks = experiment.tasks()
    pairs = list(product(zip(tasks, _folder_names(tasks), strict=True), experiment.sites))
    for ((task, name), site), part in zip(pairs, in_parts(progress, "probing", len(pairs)), strict=True):
        if (task.attribute, site.layer) in skip:
            continue
        selecting, checking = in_parts(part, "probing", 2)
        splits = splits_of(task, vectors.probed, site)
        selection = select(splits, options, selecting)
        probed = Probed(dataset, task, site, splits, options, selection, checks.bootstrap, checks.seed)
        result = _describe(probed, experiment, vectors.probed.coverage, f"{name}-layer{site.layer}")
        result = checked(result, probed, checks, experiment.encoder, vectors, checking)
        checking("checking", 1, 1)
        yield Finding.of(result, probed, experiment.plot_pairs, experiment.encoder.namer(site))


def _check_named_dimensions(experiment: Experiment, width: int) -> None:
    plotted = [dimension for pair in experiment.plot_pairs for dimension in pair]
    for option, dimensions in (
        ("given_dimensions", experiment.checks.given_dimensions),
        ("plot_pairs", plotted),
    ):
        if max(dimensions, default=0) >= width:
            raise DimprobeError(
                f"{option} names dimension {max(dimensions)}, but {experiment.model} has dimensions 0 to {width - 1}.",
                field=option,
            )


def _folder_names(tasks: list[Task]) -> list[str]:
    """Attributes are users' text, so a folder takes only their plain letters, and a number on a clash."""
    names: dict[str, str] = {}
    for task in tasks:
        name = re.sub(r"[^A-Za-z0-9]+", "_", task.attribute).strip("_")[:60] or "attribute"
        name = f"{name}.{len(names)}" if name.lower() in names else name
        names[name.lower()] = name
    return list(names.values())


def _describe(probed: Probed, experiment: Experiment, coverage: Coverage, folder: str) -> Result:
    dataset, splits, selection = probed.dataset, probed.splits, probed.selection
    site, explained = probed.site, coverage.explained_variance
    sae = (
        SaeUse(name=site.sae.name, revision=site.sae.revision, explained_variance=explained)
        if site.sae
        else None
    )
    return Result(
        treebank=dataset.name,
        language=dataset.language,
        model=experiment.model,
        model_revision=experiment.encoder.revision,
        data_hash=dataset.digest,
        test_hash=digest_of(probed.task.test.spans.tolist()),
        software=Software.here("cuda" if "cuda" in (coverage.device, selection.model.device) else "cpu"),
        model_labelled=dataset.model_labelled,
        unit=dataset.unit,
        text_column=dataset.text_column,
        attribute=probed.task.attribute,
        layer=site.layer,
        site=site.component,
        sae=sae,
        **experiment.encoder.recorded(),
        **experiment.origin,
        train_share=experiment.train_share,
        values=splits.values,
        tokens={part.name: len(part) for part in (splits.train, splits.dev, splits.test)},
        width=splits.train.width,
        constant_dimensions=selection.constant_dimensions,
        estimator=probed.options.estimator,
        fitted={**selection.model.settings, "temperature": selection.probe.temperature},
        dimensions=selection.dimensions,
        dimension_names=list(map(experiment.encoder.namer(site), selection.dimensions)),
        curves=selection.curves,
        entropy=selection.entropy,
        majority_accuracy=selection.majority_accuracy,
        full_accuracy=selection.full_accuracy,
        per_value=selection.per_value,
        confusion=selection.confusion,
        dimensions_to_reach=dimensions_to_reach(selection.curves),
        extreme_words=describe_leading(probed),
        warnings=[*dataset.warnings, *selection.warnings],
        folder=folder,
    )
