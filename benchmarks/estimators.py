"""Mean test NMI and time of each probe on 28 attributes of seven small treebanks, at mBERT's last layer.

python -m benchmarks.estimators [ESTIMATOR | regressions]...
"""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

import numpy as np

from benchmarks.harness import hardware, print_table
from benchmarks.problems import random_problem, real_problems, unmeasured
from probing.checks.rankings import fit_linear
from probing.probe.examples import Splits
from probing.probe.prefilter import by_mean_difference, one_against_the_rest
from probing.probe.selection import select
from probing.schema.probe_request import Estimator, ProbeOptions

TUNED_ON = ("Lithuanian", "Belarusian", "Afrikaans", "Turkish")
UNTOUCHED = ("Hungarian", "Irish", "Latin")
EVERYTHING = ("blend", "map", "regressions")


def scores(splits: Splits, probes: Sequence[str]) -> Iterator[tuple[str, list[float]]]:
    """Each probe's NMI at 10 and 50 dimensions, its LBNMI at 50, and its seconds."""
    for estimator in filter(get_args(Estimator).__contains__, probes):
        start = time.perf_counter()
        curves = select(unmeasured(splits), ProbeOptions(estimator=estimator, device="cpu")).curves
        yield f"`{estimator}`", [curves.nmi[9], curves.nmi[49], curves.lbnmi[49], time.perf_counter() - start]
    if "regressions" not in probes:
        return
    full = fit_linear(splits, list(range(splits.train.width)), refit_with_dev=True)
    for name, order in (
        ("its largest weights", full.ranking()),
        ("`probeless`", by_mean_difference([splits.train, splits.dev])),
        ("`one_vs_rest`", one_against_the_rest([splits.train, splits.dev])),
    ):
        fits = (fit_linear(splits, order[:k], refit_with_dev=True) for k in (10, 50))
        yield (
            f"Logistic regression on {name}",
            [*(fit.score(splits.test).nmi[0] for fit in fits), np.nan, np.nan],
        )
    yield "Logistic regression on all 768", [np.nan, full.score(splits.test).nmi[0], np.nan, np.nan]


def main(probes: Sequence[str]) -> None:
    # No timing should include compiling a kernel.
    list(scores(random_problem(2, (300, 100, 100), 64), probes))
    found: dict[str, list[list[float]]] = defaultdict(list)
    tuned_on = []
    for language in (*TUNED_ON, *UNTOUCHED):
        print(language, file=sys.stderr)
        for splits in real_problems(f"UD_{language}").values():
            tuned_on.append(language in TUNED_ON)
            for probe, row in scores(splits, probes):
                found[probe].append(row)
    rows, tuned = [], np.array(tuned_on)
    for probe, attributes in found.items():
        table = np.array(attributes)
        means = [
            *table[:, :2].mean(0),
            *table[tuned, :2].mean(0),
            *table[~tuned, :2].mean(0),
            *table[:, 2:].mean(0),
        ]
        cells = ["" if np.isnan(mean) else f"{mean:.3f}" for mean in means]
        rows.append([probe, *cells, cells[-1] and (table[:, 2] == 0).sum()])
    print(hardware(), end="\n\n")
    groups = [f"{group}: {k}" for group in ("All 28", "Tuning", "Untouched") for k in (10, 50)]
    print_table(["Probe", *groups, "LBNMI at 50", "Seconds", "Attributes with LBNMI 0"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or EVERYTHING)
