"""The default estimator against other ways to select features, on whole texts at three sites of Pythia-70m.

    python -m benchmarks.whole_texts SAE_FOLDER [NusaX | SIB-200]

The folder is filled by `benchmarks.small_sae` if it does not exist. `abess` must be installed.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from abess.linear import MultinomialRegression
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

import probing
from benchmarks.harness import best_time, data_folder, hardware, print_table
from benchmarks.problems import problems, unmeasured
from benchmarks.small_sae import LAYER, MODEL, write_small_sae
from probing.checks.rankings import fit_linear
from probing.probe.examples import Splits
from probing.probe.prefilter import one_against_the_rest
from probing.probe.selection import select
from probing.schema.probe_request import ProbeOptions

DATASETS = {"NusaX": "nusax-english", "SIB-200": "sib200-english"}
STEPS, SEEDS = (2, 5, 10, 20), (0, 1, 2)
# Forward selection refits for every candidate at every step, so it would take hours on them all.
_FORWARD_CANDIDATES = 40
Subsets = list[list[int]]


def _pooled(splits: Splits) -> tuple[np.ndarray, np.ndarray]:
    """Train and dev, standardised."""
    parts = splits.train, splits.dev
    vectors = np.vstack([part.block(slice(None)) for part in parts], dtype=np.float64)
    return scale(vectors), np.concatenate([part.labels for part in parts])


def one_vs_rest(splits: Splits) -> Subsets:
    order = one_against_the_rest([splits.train, splits.dev])
    return [order[:k] for k in STEPS]


def lasso(splits: Splits) -> Subsets:
    """For each size, the largest weights at the first penalty that leaves enough of them."""
    (vectors, labels), subsets = _pooled(splits), []
    for inverse_penalty in np.geomspace(0.003, 1, 40):
        regression = LogisticRegression(C=inverse_penalty, l1_ratio=1, solver="liblinear", random_state=0)
        weights = sum(abs(regression.fit(vectors, labels == value).coef_[0]) for value in np.unique(labels))
        due = [k for k in STEPS[len(subsets) :] if k <= np.count_nonzero(weights)]
        subsets += [np.argsort(-weights)[:k].tolist() for k in due]
        if len(subsets) == len(STEPS):
            break
    return subsets


def best_subset(splits: Splits) -> Subsets:
    vectors, labels = _pooled(splits)
    varying = np.flatnonzero(vectors.any(0))
    fits = (MultinomialRegression(support_size=[k]).fit(vectors[:, varying], labels) for k in STEPS)
    return [varying[fit.coef_.any(1)].tolist() for fit in fits]


def forward(splits: Splits) -> Subsets:
    vectors, labels = _pooled(splits)
    candidates = np.array(one_against_the_rest([splits.train, splits.dev])[:_FORWARD_CANDIDATES])
    dev = PredefinedSplit(np.repeat([-1, 0], [len(splits.train), len(splits.dev)]))
    selectors = (
        SequentialFeatureSelector(
            LogisticRegression(), n_features_to_select=k, scoring="neg_log_loss", cv=dev
        )
        for k in STEPS
    )
    return [candidates[each.fit(vectors[:, candidates], labels).support_].tolist() for each in selectors]


RIVALS: dict[str, Callable[[Splits], Subsets]] = {
    "`one_vs_rest`": one_vs_rest,
    "L1 logistic regression": lasso,
    "`abess`": best_subset,
    "Forward selection": forward,
}


def compare(dataset: Path, **site: object) -> Iterator[tuple[float, float]]:
    """Each method's NMI, averaged over the steps, and its seconds. A seed only deals the probe's folds."""
    request = {"model": MODEL, "layers": [LAYER], "k": STEPS[-1], "bootstrap": 0, **site}
    (splits,) = problems(dataset, **request).values()
    runs = (probing.run(dataset, seed=seed, quiet=True, **request) for seed in SEEDS)
    nmi = np.mean([[run.results[0].curves.nmi[k - 1] for k in STEPS] for run in runs])
    yield nmi, best_time(partial(select, unmeasured(splits), ProbeOptions(STEPS[-1])), 1)
    for rival in RIVALS.values():
        start = time.perf_counter()
        # On matrices this small, they are faster without threads.
        with threadpool_limits(1):
            fits = [fit_linear(splits, subset, refit_with_dev=True) for subset in rival(splits)]
        yield np.mean([fit.score(splits.test).nmi[0] for fit in fits]), time.perf_counter() - start


def rows(sae: Path, datasets: Sequence[str]) -> Iterator[list[str]]:
    sites = {"residual": {"site": "residual"}, "MLP": {"site": "mlp"}, "SAE": {"sae": str(sae)}}
    for name, (where, site) in product(datasets, sites.items()):
        found = compare(data_folder("labelled", DATASETS[name]), **site)
        yield [f"{name}, {where}", *(f"{nmi:.3f} ({seconds:.1f} s)" for nmi, seconds in found)]


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    if not folder.exists():
        write_small_sae(folder)
    print(hardware(), end="\n\n")
    with warnings.catch_warnings(action="ignore"):
        print_table(["Data, site", "`blend`", *RIVALS], rows(folder, sys.argv[2:] or list(DATASETS)))
