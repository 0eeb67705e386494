"""The paper's experiment on the dev and test files of 33 treebanks: how many of mBERT's dimensions does it take?

`python -m benchmarks.all_treebanks OUT [OPTION…]` runs one study, which takes up where it stopped, and prints the
answer. The options are those of `dimprobe study`.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import data_folder, hardware, print_table
from probing.outcomes.study import STUDY_FILE, StudyOutcome
from probing.schema.probe_request import MBERT

STEPS = (1, 2, 5, 10, 20, 35, 50)
REQUEST = f"""
name = "33 treebanks of UD 2.1"
schema = "unimorph"
split_by = "lemma"
k = {STEPS[-1]}
min_types = 20
bootstrap = 0
share_values = false
models = [
    {{{{ name = "last layer", model = "{MBERT}", layers = "last" }}}},
    {{{{ name = "all neurons", model = "{MBERT}", site = "mlp", layers = "all", joint = true }}}},
]
datasets = {{}}
"""


def write_request(folder: Path) -> Path:
    """A treebank's dev file stands as its train file. Splitting by lemma then deals the words of both anew."""
    entries = []
    for treebank in sorted(data_folder("ud", "r2.1").iterdir()):
        dev, test = (json.dumps(str(next(treebank.glob(f"*-{split}.conllu*")))) for split in ("dev", "test"))
        entries.append(f'{{ name = "{treebank.name[3:]}", dataset = {dev}, test_file = {test} }}')
    request, text = folder / "study.toml", REQUEST.format(f"[{', '.join(entries)}]")
    if not request.exists():
        folder.mkdir(parents=True, exist_ok=True)
        request.write_text(text)
    return request


def summarise(outcome: StudyOutcome) -> None:
    curves: dict[str, list[list[float]]] = {}
    for result in outcome.results:
        nmi = result.curves.nmi
        curves.setdefault(result.series, []).append(nmi + nmi[-1:] * (STEPS[-1] - len(nmi)))
    means = {series: np.mean(own, axis=0) for series, own in curves.items()}
    last_layer = means["last layer"][-1]

    def first_at(curve: np.ndarray, level: float) -> int:
        return int(np.argmax(curve >= level)) + 1

    print_table(
        [
            "Mean test NMI",
            "Results",
            *map(str, STEPS),
            "To 95% of its own at 50",
            "To the last layer's at 50",
        ],
        (
            [
                series,
                len(curves[series]),
                *(f"{mean[step - 1]:.3f}" for step in STEPS),
                first_at(mean, 0.95 * mean[-1]),
                first_at(mean, last_layer),
            ]
            for series, mean in means.items()
        ),
    )
    languages = {result.dataset_name for result in outcome.results}
    print(f"\n{len(languages)} treebanks have results. Failed: {len(outcome.summary.failed)}.")


if __name__ == "__main__":
    out, began = Path(sys.argv[1]), time.perf_counter()
    command = [
        sys.executable,
        "-m",
        "service.cli",
        "study",
        write_request(out),
        "--out",
        out / "files",
        *sys.argv[2:],
    ]
    subprocess.run(command, check=True, stdout=sys.stderr)
    print(f"{hardware()}: {(time.perf_counter() - began) / 60:.0f} minutes\n")
    summarise(StudyOutcome.model_validate_json((out / "files" / STUDY_FILE).read_bytes()))
