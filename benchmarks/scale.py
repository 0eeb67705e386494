"""Time and memory of a whole probe at the size of Czech Case, and at a width of 4,096."""

import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import psutil

from benchmarks.harness import Row, best_time, print_rows
from benchmarks.problems import CZECH_CASE, random_problem
from probing.probe.selection import select
from probing.schema.probe_options import Estimator, ProbeOptions

SIZES = {"Czech Case": (CZECH_CASE, 768), "A wide model": ((40_000, 20_000, 5_000), 4096)}
ESTIMATORS: tuple[Estimator, ...] = ("map", "crossfit")


def measure() -> list[Row]:
    rows = []
    for (name, (sizes, width)), estimator in product(SIZES.items(), ESTIMATORS):
        tenth, _ = _in_fresh_process(tuple(size // 10 for size in sizes), width, estimator)
        full, memory = _in_fresh_process(sizes, width, estimator)
        rows.append(
            Row(
                f"{name}, `{estimator}`: 6 values, {sizes[0]:,} train and {sizes[1]:,} dev tokens, {width:,} wide",
                "Linear in tokens (at most 12.5× a tenth); under 2 GB",
                f"{full:.1f} s, {full / tenth:.1f}× a tenth ({tenth:.1f} s); {memory / 1e9:.2f} GB",
                full <= 12.5 * tenth and memory < 2e9,
            )
        )
    return rows


def _in_fresh_process(sizes: tuple[int, ...], width: int, estimator: Estimator) -> tuple[float, int]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_run, sizes, width, estimator).result()


def _run(sizes: tuple[int, ...], width: int, estimator: Estimator) -> tuple[float, int]:
    """Seconds, and the process's peak memory, PyTorch's own included, less mapped files."""
    options = ProbeOptions(estimator=estimator, device="cpu")
    select(random_problem(6, (300, 100, 100), 64), options)
    process, peak, finished = psutil.Process(), 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not finished.wait(0.02):
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)

    with tempfile.TemporaryDirectory() as folder:
        splits = random_problem(6, sizes, width, Path(folder, "vectors"))
        threading.Thread(target=watch, daemon=True).start()
        seconds = best_time(lambda: select(splits, options), 1)
        finished.set()
    return seconds, peak


if __name__ == "__main__":
    print_rows(measure())
