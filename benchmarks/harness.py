"""What the benchmarks share: the data, a timer and a table."""

import os
import platform
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import psutil


@dataclass(frozen=True)
class Row:
    work: str
    target: str
    measured: str
    met: bool


def data_folder(*path: str) -> Path:
    folder = Path(os.environ.get("DIMPROBE_TEST_DATA", ""), *path)
    if not folder.is_dir():
        sys.exit(f"Nothing at {folder}. Set DIMPROBE_TEST_DATA to the folder that holds {Path(*path)}.")
    return folder.resolve()


def treebank(name: str) -> Path:
    """A UD 2.1 treebank in the test data."""
    return data_folder("ud", "r2.1", name)


def best_time(work: Callable[[], object], repeats: int = 3) -> float:
    """Seconds of the fastest run: noise only ever adds time."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def best_of_rounds(*timers: Callable[[], float], rounds: int = 3) -> list[float]:
    """Each timer's fewest seconds. They take turns, so that a shared machine's slow spell hits them alike."""
    return [
        min(seconds) for seconds in zip(*([timer() for timer in timers] for _ in range(rounds)), strict=True)
    ]


def peak_megabytes() -> float:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux ru_maxrss starts from the parent's peak, which would hide any growth.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    memory = psutil.virtual_memory().total / 2**30
    return f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB"


def print_table(header: list[str], rows: Iterable[Iterable[object]]) -> None:
    """Markdown, ready for the docs."""
    for cells in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_rows(rows: Iterable[Row]) -> None:
    print(hardware(), end="\n\n")
    print_table(
        ["Work", "Target", "Measured", "Met"],
        ([row.work, row.target, row.measured, "yes" if row.met else "no"] for row in rows),
    )


@contextmanager
def empty_cache() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, DIMPROBE_CACHE=folder):
        yield Path(folder)
