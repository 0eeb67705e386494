"""Mean test NMI of each probe over the 28 attributes of seven small treebanks, on mBERT's last layer."""

import sys
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from benchmarks.harness import print_table
from benchmarks.problems import real_problems
from probing.checks.rankings import by_mean_difference, fit_linear
from probing.probe.examples import Splits
from probing.probe.selection import select
from probing.schema.probe_options import ProbeOptions

TUNED_ON = ("Lithuanian", "Belarusian", "Afrikaans", "Turkish")
UNTOUCHED = ("Hungarian", "Irish", "Latin")


def scores(splits: Splits) -> Iterator[tuple[str, list[float]]]:
    """Each probe's NMI at 10 and 50 dimensions, and its LBNMI at 50."""
    models = {}
    for estimator in ("map", "pooled", "crossfit", "student"):
        selection = select(splits, ProbeOptions(estimator=estimator))
        models[estimator], curves = selection.model, selection.curves
        yield f"`{estimator}`", [curves.nmi[9], curves.nmi[49], curves.lbnmi[49]]
    for data, model in (("train", models["pooled"]), ("train and dev", models["crossfit"])):
        full = fit_linear(splits, list(range(splits.train.width)), refit_with_dev=model.cross_fitted)
        for name, order in (
            ("its largest weights", full.ranking()),
            ("Probeless", by_mean_difference(model)),
        ):
            probes = (fit_linear(splits, order[:k], refit_with_dev=model.cross_fitted) for k in (10, 50))
            yield (
                f"Logistic regression on {name}; {data}",
                [*(p.score(splits.test).nmi[0] for p in probes), np.nan],
            )
        yield f"Logistic regression on all 768; {data}", [np.nan, full.score(splits.test).nmi[0], np.nan]


def main() -> None:
    table: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for language in (*TUNED_ON, *UNTOUCHED):
        print(language, file=sys.stderr)
        for splits in real_problems(f"UD_{language}").values():
            for probe, row in scores(splits):
                table["All seven"][probe].append(row)
                table[", ".join(TUNED_ON if language in TUNED_ON else UNTOUCHED)][probe].append(row)
    for group, probes in table.items():
        rows = []
        for probe, attributes in probes.items():
            lbnmi = np.array(attributes)[:, 2]
            means = ["" if np.isnan(mean) else f"{mean:.3f}" for mean in np.mean(attributes, axis=0)]
            rows.append(
                [probe, *means, "" if np.isnan(lbnmi[0]) else f"{(lbnmi == 0).sum()} of {len(lbnmi)}"]
            )
        print(f"\n{group}\n")
        print_table(["Probe", "NMI, 10", "NMI, 50", "LBNMI, 50", "LBNMI of 0"], rows)


if __name__ == "__main__":
    main()
