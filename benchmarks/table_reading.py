"""Reading, labelling and splitting a generated table, against pandas' parsing alone, at two sizes."""

import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import pandas
import psutil

from benchmarks.harness import Row, best_time, print_rows
from probing.operations.context import Context
from probing.operations.inputs import inspect_request
from probing.schema.probe_request import ProbeSettings

SIZES = (100_000, 1_000_000)
MOST_GROWTH = 15


def measure() -> list[Row]:
    seconds, peaks = [], []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "texts.csv")
        for size in SIZES:
            rows = (
                f'{n},"Text number {n}, which is about as long as a short sentence.",v{n % 7}\n'
                for n in range(size)
            )
            with path.open("w") as file:
                file.write("id,text,label\n")
                file.writelines(rows)
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                taken, peak = fresh.submit(_inspect, path).result()
            seconds.append(taken)
            peaks.append(peak)
        baseline, size = best_time(partial(pandas.read_csv, path), 2), path.stat().st_size
    time_growth, memory_growth = seconds[1] / seconds[0], peaks[1] / peaks[0]
    return [
        Row(
            "Inspecting a CSV file of a million texts",
            f"At most {MOST_GROWTH} times the time and memory of a tenth of it",
            f"{time_growth:.1f} and {memory_growth:.1f} times ({seconds[1]:.1f} s, {seconds[1] / baseline:.0f} times "
            f"pandas.read_csv; {peaks[1] / 1e6:.0f} MB for a file of {size / 1e6:.0f} MB)",
            max(time_growth, memory_growth) <= MOST_GROWTH,
        )
    ]


def _inspect(path: Path) -> tuple[float, int]:
    """Seconds, and the most bytes that it added to the process."""
    before = psutil.Process().memory_info().rss
    seconds = best_time(partial(inspect_request, ProbeSettings(dataset=str(path)), Context()), 1)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


if __name__ == "__main__":
    print_rows(measure())
