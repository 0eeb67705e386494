"""What the command line costs beyond its work: `--help`, and a repeat `run` from the cache."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from unittest.mock import patch

import numpy as np

from benchmarks.harness import Row, best_of_rounds, print_rows, treebank
from probing.io.disk import cache_folder
from tasks.config import Config
from tasks.stores import Stores
from tests.support.servers import wait_for
from tests.support.terminal import terminal

DIMPROBE = [sys.executable, "-m", "service.cli"]
# What selection computes with. Not what only dimprobe's requests, jobs and terminal need.
WITHOUT_TORCH = "numpy, scipy.linalg, scipy.optimize, scipy.sparse, scipy.special, psutil, threadpoolctl"
LIBRARIES = f"{WITHOUT_TORCH}, torch"


def measure() -> list[Row]:
    help_, bare = best_of_rounds(
        partial(_last_line_at, [*DIMPROBE, "--help"]), partial(_importing, "sys"), rounds=5
    )
    run = [*DIMPROBE, "run", str(treebank("UD_Lithuanian"))]
    with (
        tempfile.TemporaryDirectory() as home,
        patch.dict(os.environ, DIMPROBE_HOME=home, DIMPROBE_CACHE=str(cache_folder())),
    ):
        _last_line_at(run)
        shown, prompt = np.min([_on_a_terminal(run) for _ in range(5)], 0)
        answer, imports, fewer = best_of_rounds(
            partial(_last_line_at, run),
            partial(_importing, LIBRARIES),
            partial(_importing, WITHOUT_TORCH),
            rounds=5,
        )
    return [
        Row("`dimprobe --help`", "Under 0.5 s", f"{help_:.2f} s (bare Python: {bare:.2f} s)", help_ < 0.5),
        Row(
            "The prompt after a repeat `run` on a terminal, Lithuanian",
            "2× the time of its answer",
            f"{prompt / shown:.2f}× ({prompt:.2f} s against {shown:.2f} s)",
            prompt <= 2 * shown,
        ),
        *(
            Row(
                "The answer of a repeat `run`, Lithuanian",
                f"1.5× importing {libraries}",
                f"{answer / baseline:.2f}× ({answer:.2f} s against {baseline:.2f} s)",
                answer <= 1.5 * baseline,
            )
            for libraries, baseline in (("selection's libraries", imports), ("them without PyTorch", fewer))
        ),
    ]


def _importing(modules: str) -> float:
    return _last_line_at([sys.executable, "-c", f"import {modules}; print(flush=True)"])


def _on_a_terminal(command: list[str]) -> tuple[float, float]:
    """Seconds until the table is on the screen, and until the command has ended."""
    start = time.perf_counter()
    with terminal(command) as screen:
        shown = next(time.perf_counter() for line in screen if "On the test split" in line)
    ended = time.perf_counter()
    with closing(
        Stores(Config())
    ) as stores:  # The next round must not share the cores with this one's figures.
        wait_for(lambda: not stores.outbox.backlog()[0], "MLflow")
    return shown - start, ended - start


def _last_line_at(command: list[str]) -> float:
    """Seconds until all of stdout has come through a pipe."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        arrivals = [time.perf_counter() - start for _ in process.stdout]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return arrivals[-1]


if __name__ == "__main__":
    print_rows(measure())
