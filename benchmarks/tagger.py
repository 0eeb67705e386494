"""The multilingual preset on test, beside the baseline on the same encoder and UDPipe 1.

    python -m benchmarks.tagger                       # the table in docs/tagger.md
    python -m benchmarks.tagger --pair UD_Polish UD_Slovak --size 100

The figures are not comparable with the paper's: the source languages' training files are not in the test
data, so their dev and test files stand in.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.harness import hardware, print_table, treebank
from benchmarks.udpipe import udpipe_labels
from probing.io.disk import write_record
from probing.operations.context import Context
from probing.outcomes.tagger import TaggerOutcome
from probing.progress import no_progress
from probing.schema.tagger_jobs import RESULT_FILE, TaggerSettings, TaggingScores
from probing.tagger.evaluation import score
from probing.tagger.training import train_tagger
from probing.tagger.training_data import load_training_data

CASES = [
    ("UD_Finnish", "UD_Hungarian", 100),
    ("UD_Finnish", "UD_Hungarian", 910),
    ("UD_Spanish", "UD_Portuguese", 100),
    ("UD_Danish", "UD_Swedish", 100),
    ("UD_Russian", "UD_Bulgarian", 100),
]
COLUMNS = {
    "accuracy": "Accuracy",
    "micro_f1": "Micro F1",
    "macro_f1": "Macro F1",
    "confident_share": "Labels at 0.9 or more",
    "confident_precision": "Of those, right",
}


def trained(folder: Path, source: str | None, target: str, size: int, **options: Any) -> TaggerOutcome:
    """Train into `folder`, unless an earlier run has finished there with these settings."""
    paths = {"source": source and str(treebank(source)), "target": str(treebank(target))}
    settings = TaggerSettings(**paths, target_size=size, **{"preset": "paper", **options})
    result = folder / RESULT_FILE
    if not result.exists() or TaggerOutcome.model_validate_json(result.read_bytes()).settings != settings:
        write_record(result, train_tagger(settings, folder, Context().open))
    return TaggerOutcome.model_validate_json(result.read_bytes())


def udpipe_scores(target: str, size: int, split: str) -> TaggingScores:
    settings = TaggerSettings(target=str(treebank(target)), target_size=size, preset="paper")
    data = load_training_data(settings, Context().open, no_progress)
    sentences = data.parts()[split]
    gold = [bundle for sentence in sentences for bundle in sentence.bundles]
    seen = [bundle for sentence in data.target for bundle in sentence.bundles]
    return score(gold, udpipe_labels(settings.target, data, sentences), seen)


def cells(runs: Sequence[TaggingScores]) -> Iterator[str]:
    """Each score's mean in percent, and the range over the seeds."""
    for column in COLUMNS:
        values = [100 * value for run in runs if (value := getattr(run, column)) is not None]
        if len(values) > 1:
            yield f"{fmean(values):.1f} ({min(values):.1f}–{max(values):.1f})"
        else:
            yield f"{values[0]:.1f}" if values else ""
    yield f"{fmean(run.new_bundles_right for run in runs):.0f} of {runs[0].new_bundles:,}"


def rows(source: str, target: str, size: int, seeds: int, out: Path) -> Iterator[list[object]]:
    case = [f"{source} → {target}".replace("UD_", ""), size]
    for architecture in ("factor_graph", "baseline"):
        options = {"preset": "multilingual", "architecture": architecture}
        outcomes = [
            trained(
                out / f"{source}-{target}-{size}-{architecture}-{seed}",
                source,
                target,
                size,
                seed=seed,
                **options,
            )
            for seed in range(seeds)
        ]
        scores = [outcome.scores_by_split()["test"] for outcome in outcomes]
        yield [*case, architecture.replace("_", " "), *cells(scores)]
    yield [*case, "UDPipe 1", *cells([udpipe_scores(target, size, "test")])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pair", nargs=2, metavar=("SOURCE", "TARGET"), help="any two treebanks in ud/r2.1")
    parser.add_argument("--size", type=int, default=100, help="target sentences, with --pair")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="keep the taggers here, and resume from them")
    arguments = parser.parse_args()

    cases = [(*arguments.pair, arguments.size)] if arguments.pair else CASES
    print(hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        print_table(
            ["Languages", "Sentences", "Tagger", *COLUMNS.values(), "New bundles right"],
            (row for case in cases for row in rows(*case, arguments.seeds, out)),
        )


if __name__ == "__main__":
    main()
