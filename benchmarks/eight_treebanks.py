"""The paper's study on eight treebanks: mBERT and a small fastText model, under `map` and `pooled`.

Each fastText model is trained here, on its treebank's training text. They are not the paper's vectors.
Run it from the repository's root. A second run resumes, and embeds nothing again.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import fasttext

from benchmarks.harness import hardware, print_table, treebank
from probing.operations.context import Context
from probing.operations.inputs import prepare_dataset
from probing.outcomes.study import StudyOutcome
from probing.stats.aggregates import group_by, mean_at
from probing.studies.request import load_study
from tasks.config import Config
from tasks.worker.local import run_locally

STUDY = Path(__file__).with_suffix(".toml")


def train_fasttext(sentences: list[list[str]], path: Path) -> None:
    """Skip-gram with character n-grams, on one thread so that it repeats exactly."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        text, staged = Path(scratch, "text.txt"), Path(scratch, path.name)
        text.write_text("".join(" ".join(words) + "\n" for words in sentences), encoding="utf-8")
        model = fasttext.train_unsupervised(
            str(text), dim=100, epoch=20, minCount=1, bucket=100_000, thread=1, verbose=0
        )
        model.save_model(str(staged))
        staged.rename(path)


def print_tables(outcome: StudyOutcome) -> None:
    print(hardware(), end="\n\n")
    print_table(
        ["Model, estimator", "Results", "LBNMI at 2", "at 10", "at 50", "NMI at 50", "LBA at 50", "LBNMI 0"],
        (
            [
                means.series,
                means.results,
                *(f"{score:.3f}" for score in (*means.lbnmi.values(), means.nmi[50], means.lba[50])),
                means.zero_lbnmi,
            ]
            for means in outcome.summary.means
        ),
    )
    print("\nLBNMI at 50 dimensions, mean over attributes:\n")
    series = [means.series for means in outcome.summary.means]
    rows = []
    for name, results in group_by(outcome.results, lambda result: result.dataset_name).items():
        cells = group_by(results, lambda result: result.series)
        scores = (f"{mean_at(cells[each], 'lbnmi', 50):.3f}" if each in cells else "–" for each in series)
        rows.append([name, len({result.attribute for result in results}), *scores])
    print_table(["Treebank", "Attributes", *series], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", help="only these, as in UD_Latin")
    arguments = parser.parse_args()

    chosen = {"datasets": arguments.datasets} if arguments.datasets else {}
    settings = load_study(STUDY, {"ud_folder": str(treebank("UD_Lithuanian").parent), **chosen})
    for member in settings.members():
        if member.model.endswith(".bin") and not Path(member.model).exists():
            print(f"Training {member.model}", file=sys.stderr)
            dataset = prepare_dataset(member, Context())
            in_train = dataset.split[dataset.spans.starts[:-1]] == 0
            sentences = [words for words, kept in zip(dataset.spans.by_text(), in_train, strict=True) if kept]
            train_fasttext(sentences, Path(member.model))

    run = run_locally(Config(), "study", settings)
    print_tables(run.outcome)
    print(f"\nThe report: {run.folder / 'report.html'}")
    if omitted := run.outcome.summary.failed + run.outcome.summary.skipped:
        sys.exit("\n".join(f"No result for {each.dataset}: {each.reason}" for each in omitted))


if __name__ == "__main__":
    main()
