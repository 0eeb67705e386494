"""What the command line costs before any work: `--help`, and a repeat `run` from the cache."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, best_time, print_rows, treebank

DIMPROBE = str(Path(sys.executable).with_name("dimprobe"))
_run = partial(subprocess.run, check=True, capture_output=True, text=True)


def measure() -> list[Row]:
    seconds = best_time(partial(_run, [DIMPROBE, "--help"]), 5)
    bare = best_time(partial(_run, [sys.executable, "-c", ""]), 5)
    command = [DIMPROBE, "run", str(treebank("UD_Lithuanian")), "--preset", "paper"]
    _run(command)
    imports = _run([sys.executable, "-X", "importtime", *command]).stderr
    imported = bool(re.search(r"\| +transformers$", imports, re.MULTILINE))
    repeat = best_time(partial(_run, command), 1)
    return [
        Row(
            "`dimprobe --help`", "Under 0.5 s", f"{seconds:.2f} s (bare Python: {bare:.2f} s)", seconds < 0.5
        ),
        Row(
            "A repeat `run` of Lithuanian from the cache",
            "No transformers import",
            f"{'Imported' if imported else 'None'}; {repeat:.1f} s with figures and MLflow",
            not imported,
        ),
    ]


if __name__ == "__main__":
    print_rows(measure())
