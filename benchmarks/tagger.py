"""Accuracy and F1 of the factor graph and the baseline, trained across two languages.

    python -m benchmarks.tagger                       # every row of the table in docs/tagger.md
    python -m benchmarks.tagger --pair UD_Danish UD_Swedish --size 100 --variant baseline --variant full

The figures are not comparable with the paper's: the source languages' training files are not in the test
data, so their dev and test files stand in.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import hardware, print_table, treebank
from probing.devices import resolve_device
from probing.preparation import Loader
from probing.schema.fields import parse_settings
from probing.schema.probe_request import MBERT
from probing.schema.tagger_jobs import SCORE_NAMES, TaggerSettings
from probing.tagger.training import train_tagger

VARIANTS: dict[str, dict[str, Any]] = {
    "baseline": {"architecture": "baseline"},
    "full": {},
    "no-pairwise": {"pairwise": False},
    "no-transitions": {"transitions": False},
    "unary-only": {"pairwise": False, "transitions": False},
    "mbert-baseline": {"architecture": "baseline", "encoder": MBERT},
    "mbert-full": {"encoder": MBERT},
}


@dataclass(frozen=True)
class Experiment:
    source: str
    target: str
    size: int
    variant: str


EXPERIMENTS = [
    *(Experiment("UD_Finnish", "UD_Hungarian", 100, variant) for variant in VARIANTS),
    *(Experiment("UD_Finnish", "UD_Hungarian", 1000, variant) for variant in ("baseline", "full")),
    *(Experiment("UD_Spanish", "UD_Portuguese", 100, variant) for variant in ("baseline", "full")),
]


def run(experiment: Experiment, options: dict[str, Any], folder: Path) -> list[object]:
    request = {
        "source": str(treebank(experiment.source)),
        "target": str(treebank(experiment.target)),
        "target_size": experiment.size,
        **VARIANTS[experiment.variant],
        **options,
    }
    name = "-".join(map(str, (vars(experiment) | options).values()))
    outcome = train_tagger(parse_settings(TaggerSettings, request), folder / name, Loader().open)
    if outcome.test is None:
        sys.exit(f"{experiment.target} has no test split to score.")
    return [
        " → ".join(outcome.languages),
        f"{outcome.sentences['source']} + {outcome.sentences['target']}",
        experiment.variant,
        f"{outcome.best_epoch} of {len(outcome.epochs)}",
        *(f"{100 * score:.1f}" for score in outcome.test.headline().values()),
        f"{outcome.test.new_bundles_right} of {outcome.test.new_bundles}",
    ]


def run_all(
    experiments: list[Experiment], options: dict[str, Any], folder: Path, jobs: int
) -> Iterator[list[object]]:
    """Rows in the order that they finish."""
    threads = max(1, torch.get_num_threads() // jobs)
    with ProcessPoolExecutor(
        jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (threads,)
    ) as pool:
        for finished in as_completed([pool.submit(run, each, options, folder) for each in experiments]):
            yield finished.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pair", nargs=2, metavar=("SOURCE", "TARGET"), help="any two treebanks in ud/r2.1")
    parser.add_argument("--size", type=int, default=100, help="target sentences, with --pair")
    parser.add_argument("--variant", action="append", choices=VARIANTS, help="default: all")
    parser.add_argument("--options", type=json.loads, default={}, help='settings as JSON: {"lstm_width": 64}')
    parser.add_argument("--jobs", type=int, default=1, help="trainings at once")
    parser.add_argument("--out", type=Path, help="keep the taggers here, and resume unfinished ones")
    arguments = parser.parse_args()

    variants = arguments.variant or list(VARIANTS)
    experiments = [experiment for experiment in EXPERIMENTS if experiment.variant in variants]
    if arguments.pair:
        experiments = [Experiment(*arguments.pair, arguments.size, variant) for variant in variants]
    device = resolve_device(arguments.options.get("device", "auto"))
    print(hardware(), torch.cuda.get_device_name() if device.type == "cuda" else "no GPU", sep="; ")
    print(f"Settings other than the defaults: {json.dumps(arguments.options)}", end="\n\n")
    header = ["Languages", "Sentences", "Model", "Epoch kept", *SCORE_NAMES.values(), "New bundles right"]
    with tempfile.TemporaryDirectory() as scratch:
        print_table(
            header, run_all(experiments, arguments.options, arguments.out or Path(scratch), arguments.jobs)
        )


if __name__ == "__main__":
    main()
