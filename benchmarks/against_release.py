"""This checkout against the last commit of version 0.1.0, in turns, through the public interface alone.

python -m benchmarks.against_release [script|wide|attributes]...
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import probing
from benchmarks.estimators import TUNED_ON, UNTOUCHED
from benchmarks.harness import Row, best_of_rounds, best_time, print_rows, treebank
from benchmarks.problems import real_problems
from probing.io.disk import cache_folder

PROJECT = Path(__file__).parents[1]
_RELEASE = "d6dfa5b"

_FIT = """
import json, sys, time, numpy, probing
arrays = numpy.load(sys.argv[1])
vectors, labels, probe = arrays["vectors"], arrays["labels"], probing.DimensionProbe(device="cpu")
start = time.perf_counter()
probe.fit(vectors, labels)
print(json.dumps([[time.perf_counter() - start, probe.dimensions_.tolist(), 0, 0]]))
"""
_SELECT = """
import json, sys, time, numpy, probing
select, rows = probing.select_dimensions, []
for arrays in map(numpy.load, sys.argv[1:]):
    splits = [(arrays[f"arr_{2 * part}"], arrays[f"arr_{2 * part + 1}"]) for part in range(3)]
    start = time.perf_counter()
    found = select(*splits, device="cpu")
    rows.append([time.perf_counter() - start, found.dimensions, found.curves.nmi[9], found.curves.nmi[49]])
print(json.dumps(rows))
"""


def measure(*names: str) -> Iterator[Row]:
    parts = {"script": _script, "wide": _wide, "attributes": _attributes}
    with tempfile.TemporaryDirectory() as folder:
        packed = subprocess.run(["git", "archive", _RELEASE], cwd=PROJECT, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=packed.stdout, check=True)
        for name in names or parts:
            yield from parts[name](Path(folder))


def _script(earlier: Path) -> Iterator[Row]:
    def run(checkout: Path) -> float:
        home = {
            "DIMPROBE_HOME": str(earlier / f"{checkout.name}.home"),
            "DIMPROBE_CACHE": str(cache_folder()),
        }
        command = ["-m", "service.cli", "run", str(treebank("UD_Lithuanian")), "--layer", "last"]
        return best_time(lambda: _python(checkout, *command, **home), 1)

    # The first round fills the cache and makes the stores.
    before, now = best_of_rounds(partial(run, earlier), partial(run, PROJECT), rounds=6)
    measured = f"{now / before:.2f}× ({now:.1f} s against {before:.1f} s)"
    yield Row("A repeat `run` in a script, Lithuanian", "2/3 of the time", measured, now <= 2 / 3 * before)


def _wide(earlier: Path) -> Iterator[Row]:
    read = probing.activations(treebank("UD_Belarusian"), site="mlp", layers="all", quiet=True)
    for attribute in ("Number", "Case"):
        labels = read.examples[attribute].dropna()[:3000]
        labels = labels[labels.map(labels.value_counts()) >= 100]
        np.savez(earlier / "wide.npz", vectors=read.array[labels.index], labels=labels.to_numpy(str))
        (before, _), (now, _), same = _in_turns(earlier, _FIT, earlier / "wide.npz")
        yield Row(
            f"`DimensionProbe` on mBERT's {len(read.names):,} neurons: {len(labels):,} Belarusian words, "
            f"{labels.nunique()} values of {attribute}",
            "Half of the time",
            f"{now / before:.2f}× ({now:.1f} s against {before:.1f} s); {'the same' if same else 'OTHER'} dimensions",
            now <= before / 2,
        )


def _attributes(earlier: Path) -> Iterator[Row]:
    files = []
    for language in (*TUNED_ON, *UNTOUCHED):
        for attribute, splits in real_problems(f"UD_{language}").items():
            files.append(earlier / f"{language}-{attribute}.npz")
            np.savez(files[-1], *(array for part in splits.parts for array in (part.matrix(), part.labels)))
    (before, nmi_before), (now, nmi), same = _in_turns(earlier, _SELECT, *files)
    yield Row(
        f"`blend` on {len(files)} attributes",
        "1.5× as fast, and mean NMI at most 0.003 lower",
        f"{before / now:.2f}× ({now:.2f} s against {before:.2f} s each); NMI at 10 and 50 is {nmi[0]:.4f} and "
        f"{nmi[1]:.4f}, against {nmi_before[0]:.4f} and {nmi_before[1]:.4f}; the same dimensions on {same}",
        before >= 1.5 * now and bool((nmi >= nmi_before - 0.003).all()),
    )


def _in_turns(earlier: Path, code: str, *files: Path) -> tuple[Any, Any, int]:
    """Each checkout's mean over the files of its best seconds, with its mean NMIs; and how many selections agree."""
    rounds = [
        [json.loads(_python(checkout, "-c", code, *map(str, files))) for checkout in (earlier, PROJECT)]
        for _ in range(3)
    ]
    seconds = np.min([[[row[0] for row in rows] for rows in turn] for turn in rounds], 0).mean(1)
    scores = np.mean([[row[2:] for row in rows] for rows in rounds[0]], 1)
    same = sum(old[1] == new[1] for old, new in zip(*rounds[0], strict=True))
    return (seconds[0], scores[0]), (seconds[1], scores[1]), same


def _python(checkout: Path, *arguments: str, **environment: str) -> str:
    """Python finds its modules in the working folder first."""
    command, inherited = [sys.executable, *arguments], os.environ | environment
    return subprocess.run(
        command, cwd=checkout, env=inherited, capture_output=True, check=True, text=True
    ).stdout


if __name__ == "__main__":
    print_rows(measure(*sys.argv[1:]))
