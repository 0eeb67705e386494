"""Selection for numeric labels: against its rivals on six public files, its time by width, and its intervals.

python -m benchmarks.numeric [files | width | coverage]...
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas
from sklearn.linear_model import RidgeCV, lars_path
from sklearn.metrics import r2_score
from sklearn.preprocessing import StandardScaler

import probing
from benchmarks.harness import best_time, data_folder, hardware, print_table
from probing.data.tables.formats import tables_in_memory
from probing.operations.context import Context
from probing.operations.probe import resolve
from probing.pipeline import embed
from probing.probe.examples import Examples
from probing.probe.numbers.fitting import Numbers
from probing.probe.selection import select
from probing.schema.probe_request import ProbeOptions, ProbeSettings
from probing.stats.quantiles import ranges_of

MODEL, TRAIN, TEST, STEPS = "EleutherAI/pythia-70m", 2400, 600, (10, 50)
PENALTIES = np.logspace(-1, 6, 15)


def _ours(table: pandas.DataFrame) -> tuple[list[float], float]:
    """As `dimprobe run --preset neurons -k 50` does it. The time is of selecting and scoring, after the prefilter."""
    request = {
        "dataset": "table",
        "model": MODEL,
        "preset": "neurons",
        "k": STEPS[-1],
        "label_type": "number",
    }
    tables = tables_in_memory({"train": table[:TRAIN], "test": table[TRAIN:]})
    experiment, (search,) = embed(
        resolve(ProbeSettings.model_validate(request), Context(in_memory={request["dataset"]: tables}))
    )
    splits, start = search.features.splits(*experiment.tasks()), time.process_time()
    curves = select(splits, experiment.options).curves
    return [curves.r2[step - 1] for step in STEPS], time.process_time() - start


def _rivals(table: pandas.DataFrame) -> Iterator[tuple[str, list[float], float]]:
    vectors = probing.activations(table["text"], model=MODEL, preset="neurons", quiet=True).array
    train, test = np.split(
        StandardScaler().fit(vectors[:TRAIN]).transform(vectors).astype(np.float64), [TRAIN]
    )
    known, unknown = np.split(table["label"].to_numpy(float), [TRAIN])
    centred = known - known.mean()

    def ridge(columns: object) -> float:
        return r2_score(unknown, RidgeCV(PENALTIES).fit(train[:, columns], known).predict(test[:, columns]))

    def ranked(order: np.ndarray) -> list[float]:
        return [ridge(order[:step]) for step in STEPS]

    rivals: dict[str, Callable[[], list[float]]] = {
        "Largest correlations": lambda: ranked(np.argsort(-abs(centred @ train))),
        "Least-angle regression": lambda: ranked(lars_path(train, centred, max_iter=2 * STEPS[-1])[1]),
        "A ridge regression on every neuron": lambda: [ridge(slice(None))] * len(STEPS),
    }
    for name, scores in rivals.items():
        start = time.process_time()
        yield name, scores(), time.process_time() - start


def files() -> None:
    """The first rows of each file, which are in random order. The rivals' orders are fitted by a ridge regression."""
    found, paths = defaultdict(list), sorted(data_folder("sparse-probes", "numbers").glob("*.csv"))
    for path in paths:
        read = pandas.read_csv(path, keep_default_na=False, nrows=TRAIN + TEST)
        table = pandas.DataFrame({"text": read["prompt"], "label": read["target"]})
        for name, scores, seconds in [*_rivals(table), ("dimprobe", *_ours(table))]:
            found[name].append([*scores, seconds])
    print_table(
        ["R² at 10, and at 50", *(path.stem for path in paths), "Mean", "CPU seconds a file"],
        (
            [
                name,
                *(f"{a:.3f}, {b:.3f}" for a, b, _ in [*rows, np.mean(rows, 0)]),
                f"{np.mean(rows, 0)[2]:.1f}",
            ]
            for name, rows in found.items()
        ),
    )


def width() -> None:
    generator, widths = np.random.default_rng(0), (2000, 8000, 32_000)
    vectors = generator.standard_normal((1000, widths[-1]), np.float32)
    numbers = vectors[:, :3].sum(1) + generator.standard_normal(len(vectors))
    fit = probing.DimensionRegressor(k=20).fit
    seconds = [
        best_time(partial(fit, np.ascontiguousarray(vectors[:, :each]), numbers), 2) for each in widths
    ]
    print_table(
        ["Width", "Seconds", "Over the narrowest's"],
        ([each, f"{own:.2f}", f"{own / seconds[0]:.1f}"] for each, own in zip(widths, seconds, strict=True)),
    )


def generated(rows: int, generator: np.random.Generator, noise: float, shape: str = "normal") -> Examples:
    """Three of 20 dimensions hold the label. In groups of 10, rows share half of everything."""
    groups = np.arange(rows) // (10 if shape == "grouped" else 1)
    draws = (generator.standard_normal((rows, 21)) + generator.standard_normal((rows, 21))[groups]) / np.sqrt(
        2
    )
    errors = generator.standard_t(5, rows) if shape == "outliers" else draws[:, -1]
    latent = draws[:, :3].sum(1) / np.sqrt(3) + noise * errors
    numbers = {"skewed": np.exp(latent / 2), "ratings": latent.round().clip(-2, 2)}.get(shape, latent)
    labels = ranges_of(numbers, among=numbers)
    return Examples(draws[:, :-1], np.arange(rows), labels, groups=groups, numbers=numbers)


def coverage_of(rows: int, noise: float, shape: str, probes: int = 10, tests: int = 20) -> dict[str, float]:
    """How often each interval holds the score on a large fresh sample. A tenth of the rows are test."""
    generator, target, held = np.random.default_rng(0), Numbers(), defaultdict(list)
    population = generated(40_000, generator, noise, shape)
    for _ in range(probes):
        train = generated(rows * 9 // 10, generator, noise, shape)
        _, probe = target.learn(train, train.take(slice(0)), ProbeOptions(k=4))
        truth = target.score(probe, population).curves()
        for _ in range(tests):
            test = generated(rows // 10, generator, noise, shape)
            intervals = target.score(probe, test).intervals(test.groups, 1000, 0)
            for name in ("r2", "spearman", "mi"):
                low, true, high = (getattr(each, name)[-1] for each in (intervals.low, truth, intervals.high))
                held[name].append(low <= true <= high)
            held["width"].append(intervals.high.r2[-1] - intervals.low.r2[-1])
    return {name: float(np.mean(each)) for name, each in held.items()}


def coverage() -> None:
    cases = [(rows, noise, "normal") for noise in (0.2, 2) for rows in (100, 300, 1000, 5000)]
    cases += [(rows, 0.5, shape) for shape in ("skewed", "outliers", "ratings") for rows in (300, 3000)]
    rows = ([*case, *coverage_of(*case).values()] for case in [*cases, (2000, 0.5, "grouped")])
    print_table(
        ["Rows", "Noise", "Label", "R²", "Spearman", "Bits", "Width of R²'s"],
        ([*row[:3], *(f"{share:.0%}" for share in row[3:-1]), f"{row[-1]:.3f}"] for row in rows),
    )


if __name__ == "__main__":
    print(hardware())
    for part in sys.argv[1:] or ("files", "width", "coverage"):
        print()
        {"files": files, "width": width, "coverage": coverage}[part]()
