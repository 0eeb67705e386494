"""How often the 95% intervals hold the truth, on generated data where a large fresh sample gives it."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.harness import print_table
from probing.probe.classes.target import Classes, ClassScores
from probing.probe.examples import Examples
from probing.probe.folds import grouped_folds
from probing.schema.probe_request import ProbeOptions
from probing.stats.intervals import QUANTILES, Floats, batch_sizes, sentence_totals
from probing.stats.scores import differences, entropy

WIDTH, K, POPULATION, RESAMPLES, TESTS_PER_PROBE = 50, 5, 20_000, 1000, 10
SCORES = ("nmi", "auroc", "accuracy")


def resampled_totals(totals: Floats, resamples: int, generator: np.random.Generator) -> Floats:
    """Column sums over sentences drawn with replacement: (resamples, columns)."""
    count = len(totals)
    batches = []
    for size in batch_sizes(resamples, count):
        draws = generator.integers(count, size=(size, count)) + count * np.arange(size)[:, None]
        batches.append(np.bincount(draws.ravel(), minlength=size * count).reshape(size, count) @ totals)
    return np.concatenate(batches)


@dataclass(frozen=True)
class Case:
    name: str
    rows: int
    gap: float
    """Between two values' means, in standard deviations."""
    shares: tuple[float, ...] = (0.5, 0.5)
    group_size: int = 1
    """A group's rows share a value, and half of their noise."""
    stratified: bool = True
    folds: int = 0

    def sample(self, rows: int, generator: np.random.Generator, *, stratified: bool = True) -> Examples:
        groups, values = np.arange(rows) // self.group_size, len(self.shares)
        count = groups[-1] + 1
        places = (generator.permutation(count) + 0.5) / count if stratified else generator.random(count)
        labels = np.searchsorted(np.cumsum(self.shares)[:-1], places)[groups]
        means = np.zeros((values, WIDTH))
        if values == 2:
            means[1, :3] = self.gap / np.sqrt(3)
        else:
            means[:, :K] = np.random.default_rng(0).standard_normal((values, K)) * self.gap / np.sqrt(2 * K)
        noise = generator.standard_normal((rows, WIDTH)) + generator.standard_normal((count, WIDTH))[groups]
        return Examples(means[labels] + noise / np.sqrt(2), np.arange(rows), labels, groups=groups)


CASES = [
    *(Case("strong", rows, 4) for rows in (100, 300, 1000, 5000)),
    Case("middling", 100, 2),
    *(Case("weak", rows, 0.7) for rows in (100, 1000, 5000)),
    Case("a 1% class", 3000, 3, (0.99, 0.01)),
    Case("50 classes", 1500, 3, (0.02,) * 50),
    Case("50 classes, unstratified", 1500, 3, (0.02,) * 50, stratified=False),
    *(Case(f"groups of 10, {name}", 2000, gap, group_size=10) for name, gap in (("strong", 4), ("weak", 1))),
    Case("strong, 5 folds", 300, 4, folds=5),
    Case("middling, 5 folds", 100, 2, folds=5),
    Case("weak, 5 folds", 300, 0.7, folds=5),
]


def runs(case: Case, count: int) -> Iterator[tuple[ClassScores, np.ndarray, dict[str, np.ndarray]]]:
    """Test scores, their groups, and the true curves: with folds, the mean of the folds' probes'."""
    generator, target = np.random.default_rng(0), Classes(list(range(len(case.shares))))
    population = replace(case, group_size=1).sample(POPULATION, generator)
    options = ProbeOptions(k=K, device="cpu")

    def learnt(train: Examples) -> tuple[object, dict[str, np.ndarray]]:
        _, probe = target.learn(train, train.take(slice(0)), options)
        curves = target.score(probe, population).curves()
        return probe, {name: np.array(getattr(curves, name)) for name in SCORES}

    for run in range(count):
        if case.folds:
            data = case.sample(case.rows, generator)
            fold_of = grouped_folds(data.labels, data.groups, case.folds)
            fits = [learnt(data.take(fold_of != fold)) for fold in range(case.folds)]
            parts = [target.score(probe, data.take(fold_of == fold)) for fold, (probe, _) in enumerate(fits)]
            order = np.argsort(fold_of, kind="stable").argsort()
            truth = {name: np.mean([each[name] for _, each in fits], axis=0) for name in SCORES}
            yield ClassScores.concatenated(parts, K, order), data.groups, truth
            continue
        if run % TESTS_PER_PROBE == 0:
            probe, truth = learnt(case.sample(case.rows * 9 // 10, generator))
        test = case.sample(case.rows // 10, generator, stratified=case.stratified)
        yield target.score(probe, test), test.groups, truth


def percentile_interval(scores: ClassScores, groups: np.ndarray) -> np.ndarray:
    """Of NMI, by the plain bootstrap, which is the rival."""
    columns = np.vstack([scores.log_probabilities[-1], scores.labels == np.unique(scores.labels)[:, None]])
    sums = resampled_totals(sentence_totals(columns, groups), RESAMPLES, np.random.default_rng(0))
    sums = sums[np.count_nonzero(sums[:, 1:], axis=1) > 1]
    return np.quantile(1 + sums[:, 0] / sums[:, 1:].sum(1) / np.log(2) / entropy(sums[:, 1:]), QUANTILES)


def coverage(case: Case, count: int) -> dict[str, float]:
    """The share of runs in which each interval held the truth, and the mean widths of NMI's."""
    found = defaultdict(list)
    for scores, groups, truth in runs(case, count):
        intervals, terms = scores.intervals(groups, RESAMPLES, 0), scores.terms()
        for name in SCORES:
            low, high = (getattr(end, name)[-1] for end in (intervals.low, intervals.high))
            found[name].append(low <= truth[name][-1] <= high)
        # A paired difference: all the dimensions against the first two.
        sides = ({name: terms[name].contributions[step] for name in SCORES} for step in (-1, 1))
        gap = differences(*sides, groups, RESAMPLES)["nmi"]
        found["difference"].append(gap.low <= truth["nmi"][-1] - truth["nmi"][1] <= gap.high)
        low, high = percentile_interval(scores, groups)
        found["plain"].append(low <= truth["nmi"][-1] <= high)
        found["width"].append(intervals.high.nmi[-1] - intervals.low.nmi[-1])
        found["plain width"].append(high - low)
    return {name: float(np.mean(each)) for name, each in found.items()}


def _row(case: Case) -> list[object]:
    found = coverage(case, 100 if case.folds else 200)
    shares = [f"{found[name]:.0%}" for name in (*SCORES, "difference", "plain")]
    return [
        case.name,
        case.rows,
        *shares,
        f"{found['width']:.3f}",
        f"{found['width'] / found['plain width']:.2f}",
    ]


if __name__ == "__main__":
    print_table(
        [
            "Case",
            "Rows",
            "NMI",
            "AUROC",
            "Accuracy",
            "Paired NMI",
            "Plain bootstrap",
            "Width",
            "Over the plain one's",
        ],
        (_row(case) for case in CASES if all(word in f"{case.name} {case.rows}" for word in sys.argv[1:])),
    )
