"""How a whole probe's time and memory grow with tokens, width and values, and what a busy core costs."""

import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path

import psutil

from benchmarks.harness import Row, best_time, print_rows
from benchmarks.problems import CZECH_CASE, random_problem, sparse_problem
from probing.probe.selection import select
from probing.schema.probe_request import Estimator, ProbeOptions


@dataclass(frozen=True)
class Case:
    sizes: tuple[int, ...]
    width: int
    values: int = 6
    estimator: Estimator = "blend"
    density: float = 1.0

    def __str__(self) -> str:
        kind = "" if self.density == 1 else f", {self.density:.0%} non-zero"
        return (
            f"`{self.estimator}`: {self.values} values, {sum(self.sizes):,} tokens, {self.width:,} wide{kind}"
        )


CZECH = Case(CZECH_CASE, 768)
WIDE = Case((40_000, 20_000, 5_000), 4096)
FEATURES = Case((14_000, 3_000, 3_000), 65_536, density=0.01)
INTENTS = Case((8_000, 2_000, 3_000), 768, values=77)


def measure() -> Iterator[Row]:
    tenth = tuple(size // 10 for size in CZECH_CASE)
    yield _growth("tokens", 10, CZECH, sizes=tenth)
    yield _growth("width", 16, Case((3_000, 500, 500), 65_536), width=4096)
    yield _growth("width", 16, FEATURES, width=4096)
    yield _growth("values", 11, INTENTS, values=7)
    yield _growth("values", 11, replace(FEATURES, values=77), values=7)
    yield _busy_row()
    yield _wide_row()
    yield _growth("tokens", 10, replace(CZECH, estimator="map"), sizes=tenth)


def _growth(what: str, factor: int, case: Case, **smaller: object) -> Row:
    (small, _), (large, memory) = _in_fresh_process(replace(case, **smaller)), _in_fresh_process(case)
    return Row(
        str(case),
        f"Linear in {what}; under 2 GB",
        f"{large:.1f} s, {large / small:.1f}× the time for {factor}× the {what}; {memory / 1e9:.2f} GB",
        large <= 1.25 * factor * small and memory < 2e9,
    )


def _wide_row() -> Row:
    (ours, memory), (theirs, _) = _in_fresh_process(WIDE), _in_fresh_process(replace(WIDE, estimator="map"))
    measured = f"{ours / theirs:.3f} ({ours:.1f} s against {theirs:.0f} s); {memory / 1e9:.2f} GB"
    return Row(str(WIDE), "Half of `map`'s time", measured, ours <= theirs / 2)


def _busy_row() -> Row:
    case = Case((16_000, 4_000, 4_000), 768)
    idle, _ = _in_fresh_process(case)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            busy, _ = _in_fresh_process(case)
        finally:
            rival.kill()
    measured = f"{busy / idle:.1f}× ({busy:.2f} s against {idle:.2f} s)"
    return Row(f"{case}, with another process busy", "At most 2.5× the time", measured, busy <= 2.5 * idle)


def _in_fresh_process(case: Case) -> tuple[float, int]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_run, case).result()


def _run(case: Case) -> tuple[float, int]:
    """Seconds, and the process's peak memory, PyTorch's own included, less mapped files."""
    options = ProbeOptions(estimator=case.estimator, device="cpu")
    select(random_problem(6, (300, 100, 100), 64), options)
    process, peak, finished = psutil.Process(), 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not finished.wait(0.02):
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)

    with tempfile.TemporaryDirectory() as folder:
        if case.density < 1:
            splits = sparse_problem(case.values, case.sizes, case.width, case.density)
        else:
            splits = random_problem(case.values, case.sizes, case.width, Path(folder, "vectors"))
        threading.Thread(target=watch, daemon=True).start()
        seconds = best_time(lambda: select(splits, options), 1)
        finished.set()
    return seconds, peak


if __name__ == "__main__":
    print_rows(measure())
