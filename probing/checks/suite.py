"""The checks that follow a selection: baselines, controls and stability."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from probing.checks.presence import presence_task
from probing.checks.rounds import Probed, Rounds
from probing.checks.surface import surface_splits
from probing.data.dataset import Dataset, LabelledSpans, Task
from probing.data.values import numbered
from probing.encoders.encoder import Layout
from probing.encoders.reader import Features
from probing.errors import DimprobeError
from probing.probe.examples import Examples
from probing.probe.linear import Direction, LinearProbe
from probing.progress import Progress, in_parts
from probing.schema.curves import Intervals
from probing.schema.results import Baseline, Control, Result, SaeUse, Stability
from probing.stats.intervals import MIN_SENTENCES
from probing.stats.scores import Scores, differences


def dense_baseline(probed: Probed) -> tuple[Baseline, Direction]:
    """A linear probe on the whole vector: its scores, and its weights as fitted on train and dev."""
    probe, rounds = LinearProbe.fit(probed.splits), probed.rounds
    folds = map(probed.features.splits, rounds.folds)
    scores = [LinearProbe.fit(fold).score(fold.test) for fold in folds] or [probe.score(probed.splits.test)]
    return _against(probed, rounds.pooled(scores, 1), probe.examples), probe.direction


def text_baseline(probed: Probed) -> Baseline:
    rounds = probed.rounds
    if "text" not in rounds.memo:
        spelt = (surface_splits(probed.splits.target, task, probed.dataset.spans) for task in rounds.tasks)
        fits = [(probe := LinearProbe.fit(each, standardise=False), probe.score(each.test)) for each in spelt]
        rounds.memo["text"] = rounds.pooled([scores for _, scores in fits], 1), fits[0][0].examples
    return _against(probed, *rounds.memo["text"])


def _against(probed: Probed, scores: Scores, examples: int) -> Baseline:
    curves, intervals = scores.curves(), probed.intervals(scores)
    names = [score.name for score in curves.headlines]
    found: dict[str, Any] = {name: getattr(curves, name)[0] for name in names}
    if intervals:
        sides = (
            {name: terms.contributions[-1] for name, terms in side.terms().items()}
            for side in (probed.fitted.scores, scores)
        )
        found["intervals"] = {
            name: (*getattr(intervals.low, name), *getattr(intervals.high, name)) for name in names
        }
        found["differences"] = differences(next(sides), next(sides), probed.groups, probed.resamples)
    return Baseline(examples=examples, **found)


def with_random_labels(task: Task, dataset: Dataset, seed: int) -> Task:
    """Hewitt and Liang's control task: each form keeps one label, drawn from those of train."""
    ordered = task.train.take(np.argsort(task.train.labels, kind="stable"))

    def relabelled(part: LabelledSpans) -> LabelledSpans:
        # A hash, so that a form's label does not depend on which other forms there are.
        keys = (
            f"{seed}\t{task.attribute}\t{dataset.spans.forms[span]}".encode() for span in part.spans.tolist()
        )
        draws = (int.from_bytes(hashlib.blake2b(key, digest_size=6).digest()) for key in keys)
        drawn = ordered.take(np.array([draw * len(ordered.spans) >> 48 for draw in draws], np.int64))
        return replace(drawn, spans=part.spans, groups=part.groups)

    return task.with_parts(*map(relabelled, task.parts))


def run_control(name: str, rounds: Rounds, features: Features, probed: Probed, progress: Progress) -> Control:
    try:
        control, _ = rounds.select(features, probed.options, progress)
    except DimprobeError as error:
        raise DimprobeError(f"In the {name} control: {error}", field="controls") from None
    pairs = zip(*(each.accuracy or each.r2 for each in (probed.fitted.curves, control.curves)), strict=False)
    majority = np.bincount(rounds.scored.labels).max() / len(rounds.scored.labels)
    return Control(
        dimensions=control.dimensions,
        curves=control.curves,
        intervals=probed.intervals(control.scores),
        majority_accuracy=majority if control.curves.accuracy else None,
        selectivity=[real - fake for real, fake in pairs],
    )


_MAX_DRAWS = 100


def measure_stability(probed: Probed, resamples: int, progress: Progress) -> Stability:
    """Fit and select again on train and dev sentences drawn with replacement."""
    generator = np.random.default_rng(probed.seed)
    splits, task, group_of = probed.splits, probed.task, probed.dataset.group_of
    chosen_again = np.zeros(len(probed.fitted.dimensions))
    for done in range(resamples):
        progress("resampling", done, resamples)
        train = _resample(splits.train, group_of(task.train.spans), generator)
        dev = _resample(splits.dev, group_of(task.dev.spans), generator)
        _, probe = splits.target.learn(train, dev, probed.options)
        chosen_again += np.isin(probed.fitted.dimensions, probe.dimensions)
    progress("resampling", resamples, resamples)
    return Stability(resamples=resamples, frequency=(chosen_again / resamples).tolist())


def _resample(examples: Examples, sentences: NDArray[np.int64], generator: np.random.Generator) -> Examples:
    """The examples of a bootstrap sample of sentences. Copies stay side by side, so that they share an inner fold."""
    distinct, index = np.unique(sentences, return_inverse=True)
    needed = np.bincount(examples.labels).clip(max=2)
    for _ in range(_MAX_DRAWS):
        copies = np.bincount(generator.integers(len(distinct), size=len(distinct)), minlength=len(distinct))
        drawn = np.repeat(np.arange(len(examples)), copies[index])
        if (np.bincount(examples.labels[drawn], minlength=len(needed)) >= needed).all():
            return examples.take(drawn)
    raise DimprobeError(
        f"Resamples of the {examples.name} split keep losing a value. Raise min_types or min_examples.",
        field="stability",
    )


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
        """The further tasks on which probes are selected, such as folds. Each needs its own prefilter."""
        yield from self.rounds(task, dataset).folds
        if "random_labels" in self.controls:
            yield (shuffled := with_random_labels(task, dataset, self.seed))
            yield from self.rounds(shuffled, dataset).folds
        if self.dev_score:
            yield _scored_on_dev(task)
        yield from filter(None, [presence_task(task, dataset)])


@dataclass(frozen=True)
class Search:
    """The features that one selection is made from, with the further ones that its checks compare them to."""

    features: Features
    untrained: Features | None = None


def checked(
    result: Result, probed: Probed, checks: Checks, search: Search, progress: Progress
) -> tuple[Result, Direction | None]:
    """The result with its checks filled in, and the dense baseline's weights if that was asked for."""
    dataset, task, layout = probed.dataset, probed.task, probed.features.layout
    given = [each for each in map(layout.find, checks.given_dimensions) if each is not None]
    shuffles, ranks = "random_labels" in checks.controls, checks.rankings or given
    asked = (shuffles, search.untrained, ranks, checks.stability)
    parts = in_parts(progress, "checking", sum(map(bool, asked)))
    intervals = probed.intervals(probed.fitted.scores)
    warnings = result.warnings + _sae_doubts(result.sae, layout)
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
    if checks.dev_score:
        found[f"dev_{result.curves.lead.name}"] = _dev_score(probed)
    baselines, direction = {}, None
    if "dense" in checks.baselines:
        baselines["dense"], direction = dense_baseline(probed)
    if "text" in checks.baselines:
        baselines["text"] = text_baseline(probed)
    return result.model_copy(update=found | {"baselines": baselines}), direction


def _kept_together(dataset: Dataset, split_by: str) -> NDArray[np.int64]:
    """Each span's group, which no fold may divide. With `split_by`, that is its lemma or its form."""
    if split_by == "treebank":
        return dataset.group_of(np.arange(len(dataset.spans)))
    return numbered(map(str.casefold, dataset.lemmas if split_by == "lemma" else dataset.spans.forms))


def _scored_on_dev(task: Task) -> Task:
    return task.with_parts(task.train, task.dev.take(slice(0)), task.dev)


def _dev_score(probed: Probed) -> float | None:
    """The score on dev. The blend probe has learnt from dev, so another is selected and fitted without it."""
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
        inputs = "distinct texts" if result.medium == "text" else "files"
        within = "groups" if grouped else "sentences" if result.unit == "word" else inputs
        return [f"There are no intervals: the test {result.unit}s are in under {MIN_SENTENCES} {within}."]
    lead = result.curves.lead
    if (
        (result.lower_bounds or result.estimator == "map")
        and lead.best
        and intervals.low.last <= 0 < result.curves.named()[lead.best.name][-1]
    ):
        return [
            f"At {len(result.dimensions)} dimensions {lead.label} is not clearly above zero. {lead.best.label} is a "
            "running maximum of test scores, so it can be positive by chance: read the raw curve and its interval."
        ]
    return []
