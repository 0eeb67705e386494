"""What the command line costs beyond its work: `--help`, and a repeat `run` from the cache."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from unittest.mock import patch

from benchmarks.harness import Row, best_of_rounds, print_rows, treebank
from probing.io.environment import cache_folder

DIMPROBE = [sys.executable, "-m", "service.cli"]
# What selection computes with. Not what only dimprobe's requests, jobs and terminal need.
WITHOUT_TORCH = "numpy, scipy.linalg, scipy.optimize, scipy.sparse, scipy.special, psutil, threadpoolctl"
LIBRARIES = f"{WITHOUT_TORCH}, torch"


def measure() -> list[Row]:
    help_, bare = best_of_rounds(
        partial(_last_line_at, [*DIMPROBE, "--help"]), partial(_importing, "sys"), rounds=5
    )
    run, ends = [*DIMPROBE, "run", str(treebank("UD_Lithuanian"))], []
    with (
        tempfile.TemporaryDirectory() as home,
        patch.dict(os.environ, DIMPROBE_HOME=home, DIMPROBE_CACHE=str(cache_folder())),
    ):
        _last_line_at(run)
        answer, imports, fewer = best_of_rounds(
            partial(_last_line_at, run, ends),
            partial(_importing, LIBRARIES),
            partial(_importing, WITHOUT_TORCH),
            rounds=5,
        )
    return [
        Row("`dimprobe --help`", "Under 0.5 s", f"{help_:.2f} s (bare Python: {bare:.2f} s)", help_ < 0.5),
        *(
            Row(
                "The answer of a repeat `run`, Lithuanian",
                f"1.5× importing {libraries}",
                f"{answer / baseline:.2f}× ({answer:.2f} s against {baseline:.2f} s); "
                f"{min(ends):.1f} s with figures and MLflow",
                answer <= 1.5 * baseline,
            )
            for libraries, baseline in (("selection's libraries", imports), ("them without PyTorch", fewer))
        ),
    ]


def _importing(modules: str) -> float:
    return _last_line_at([sys.executable, "-c", f"import {modules}; print(flush=True)"])


def _last_line_at(command: list[str], ends: list[float] | None = None) -> float:
    """Seconds until all of stdout has come through a pipe. Those until the process has ended go into `ends`."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        arrivals = [time.perf_counter() - start for _ in process.stdout]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    if ends is not None:
        ends.append(time.perf_counter() - start)
    return arrivals[-1]


if __name__ == "__main__":
    print_rows(measure())
