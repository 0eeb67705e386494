"""Running the checks that were asked for, and saying what a reader must know of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from probing.checks.baselines import dense_baseline, text_baseline
from probing.checks.controls import run_control, with_random_labels
from probing.checks.probed import Probed
from probing.checks.rounds import Rounds
from probing.checks.stability import measure_stability
from probing.data.dataset import Dataset, Task
from probing.data.tally import numbered
from probing.encoders.addresses import Layout
from probing.encoders.features import Features
from probing.encoders.reader import Reader
from probing.errors import DimprobeError
from probing.probe.linear import Direction
from probing.progress import Progress, in_parts
from probing.schema.curves import Intervals
from probing.schema.results import Control, Result, SaeUse
from probing.stats.bootstrap import MIN_SENTENCES

_FAIR_RECONSTRUCTION = 0.6
SMALL_TEST, _AUTO_FOLDS = 200, 5


@dataclass(frozen=True)
class Checks:
    """What each result is put through. The fields are those of a request."""

    seed: int = 0
    bootstrap: int = 0
    stability: int = 0
    dev_score: bool = False
    controls: Sequence[str] = ()
    rankings: Sequence[str] = ()
    given_dimensions: Sequence[int | str] = ()
    intervene: int = 0
    baselines: Sequence[str] = ()
    folds: int | Literal["auto"] | None = None
    split_by: str = "treebank"

    def rounds(self, task: Task, dataset: Dataset) -> Rounds:
        is_small = dataset.test_is_drawn and len(task.test.spans) < SMALL_TEST
        count = (_AUTO_FOLDS if is_small else 0) if self.folds == "auto" else self.folds
        if not count:
            return Rounds(task)
        return Rounds.in_folds(task, count, _kept_together(dataset, self.split_by))

    def notes(self, task: Task, dataset: Dataset) -> list[str]:
        if count := len(self.rounds(task, dataset).folds):
            return [f"The splits were pooled, and every example was scored, in {count} folds."]
        if self.folds != 0 and len(task.test.spans) < SMALL_TEST:
            return [
                f"With under {SMALL_TEST} test examples, intervals are wide. --folds 5 scores every example."
            ]
        return []

    def variants(self, task: Task, dataset: Dataset) -> Iterator[Task]:
        """The further tasks for which the checks select. Each needs a screen of its own."""
        yield from self.rounds(task, dataset).folds
        if "random_labels" in self.controls:
            yield (shuffled := with_random_labels(task, dataset, self.seed))
            yield from self.rounds(shuffled, dataset).folds
        if self.dev_score:
            yield _scored_on_dev(task)


@dataclass(frozen=True)
class Search:
    """The features that one selection is made from, with the further ones that its checks compare them to."""

    reader: Reader
    features: Features
    untrained: Features | None = None


def checked(
    result: Result, probed: Probed, checks: Checks, search: Search, progress: Progress
) -> tuple[Result, Direction | None]:
    """With the dense baseline's direction, if that was asked for."""
    dataset, task, layout = probed.dataset, probed.task, probed.features.layout
    given = [each for each in map(layout.find, checks.given_dimensions) if each is not None]
    shuffles, ranks = "random_labels" in checks.controls, checks.rankings or given
    asked = (shuffles, search.untrained, ranks, checks.stability, checks.intervene)
    parts = in_parts(progress, "checking", sum(map(bool, asked)))
    intervals, warnings = (
        probed.intervals(probed.fitted.scores),
        result.warnings + _sae_doubts(result.sae, layout),
    )
    controls: dict[str, Control] = {}
    found: dict[str, Any] = {"intervals": intervals, "controls": controls, "warnings": warnings}
    if checks.bootstrap:
        warnings += _interval_doubts(result, intervals, bool(dataset.group_column))
    if shuffles:
        shuffled = checks.rounds(with_random_labels(task, dataset, checks.seed), dataset)
        controls["random_labels"] = run_control(
            "random_labels", shuffled, probed.features, probed, next(parts)
        )
    if search.untrained:
        controls["untrained"] = run_control("untrained", probed.rounds, search.untrained, probed, next(parts))
    if ranks:
        from probing.checks.rankings import MAX_EXAMPLES, compare_rankings  # noqa: PLC0415 (scikit-learn)

        found["rankings"] = compare_rankings(probed, checks.rankings, given, next(parts))
        if result.folds:
            warnings.append(
                "The rankings are scored on the test split, not in folds: compare them with greedy."
            )
        if max(result.tokens["train"], result.tokens["dev"]) > MAX_EXAMPLES:
            warnings.append(f"The linear probes saw an even sample of {MAX_EXAMPLES:,} tokens per split.")
    if checks.stability:
        found["stability"] = measure_stability(probed, checks.stability, next(parts))
    if checks.intervene:
        from probing.edit.intervention import intervene  # noqa: PLC0415 (torch)

        encoder, means = (
            search.reader.encoder,
            search.reader.means(task.train.spans, task.train.labels, layout),
        )
        found["intervention"] = intervene(
            encoder,
            layout,
            dataset,
            task,
            means,
            result.dimensions,
            checks.intervene,
            checks.seed,
            next(parts),
        )
    if checks.dev_score:
        found[f"dev_{result.curves.lead.name}"] = _dev_score(probed)
    baselines, direction = {}, None
    if "dense" in checks.baselines:
        baselines["dense"], direction = dense_baseline(probed)
    if "text" in checks.baselines:
        baselines["text"] = text_baseline(probed)
    return result.model_copy(update=found | {"baselines": baselines}), direction


def _kept_together(dataset: Dataset, split_by: str) -> NDArray[np.int64]:
    """For each span, the group that a fold must not part: as the splits do, a lemma or a form if asked."""
    if split_by == "treebank":
        return dataset.group_of(np.arange(len(dataset.spans)))
    return numbered(map(str.casefold, dataset.lemmas if split_by == "lemma" else dataset.spans.forms))


def _scored_on_dev(task: Task) -> Task:
    return task.with_parts(task.train, task.dev.take(slice(0)), task.dev)


def _dev_score(probed: Probed) -> float | None:
    """A cross-fitted probe has learnt from dev, so another is selected and fitted without it."""
    splits, probe = probed.features.splits(_scored_on_dev(probed.task)), probed.fitted.probe
    if probed.options.learns_from_dev:
        try:
            _, probe = splits.target.learn(splits.train, splits.dev, probed.options)
        except DimprobeError:  # Train is too small by itself.
            return None
    return splits.target.score(probe, splits.test).curves().last


def _sae_doubts(sae: SaeUse | None, layout: Layout) -> list[str]:
    assumed = (doubt for site in layout.sites if site.sae for doubt in site.sae.doubts)
    doubts = [f"The SAE {doubt}" for doubt in dict.fromkeys(assumed)]
    if sae and sae.explained_variance is not None and sae.explained_variance < _FAIR_RECONSTRUCTION:
        doubts.append(
            f"{'One' if len(layout.sites) > 1 else 'The'} SAE reconstructs only {max(sae.explained_variance, 0):.0%} "
            "of the variance here, so its features miss much of what the model holds. That usually means that it was "
            "trained on another site, layer or model, or on very different text."
        )
    return doubts


def _interval_doubts(result: Result, intervals: Intervals | None, grouped: bool) -> list[str]:
    if not intervals:
        within = "groups" if grouped else "sentences" if result.unit == "word" else "distinct texts"
        return [f"There are no intervals: the test {result.unit}s are in under {MIN_SENTENCES} {within}."]
    lead = result.curves.lead
    if lead.best and intervals.low.last <= 0 < result.curves.named()[lead.best.name][-1]:
        return [
            f"At {len(result.dimensions)} dimensions {lead.label} is not clearly above zero. {lead.best.label} is a "
            "running maximum of test scores, so it can be positive by chance: read the raw curve and its interval."
        ]
    return []
