"""The time and the memory of a probe with both baselines on 200 classes."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas

import probing
from benchmarks.harness import Row, best_time, peak_megabytes, print_rows

CLASSES, EXAMPLES, WIDTH = 200, 10_000, 4096


def measure() -> list[Row]:
    generator, labels = np.random.default_rng(0), np.arange(EXAMPLES) % CLASSES
    vectors = generator.standard_normal((EXAMPLES, WIDTH), np.float32)
    vectors[:, :50] += generator.standard_normal((CLASSES, 50))[labels]
    table = pandas.DataFrame(
        {"text": [f"Text number {n}" for n in range(EXAMPLES)], "label": [f"v{n}" for n in labels]}
    )
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        np.save(Path(folder, "vectors.npy"), vectors)
        seconds, peak = fresh.submit(_probe, table, folder).result()
    work = f"{EXAMPLES:,} examples of {CLASSES} classes, {WIDTH:,} wide, with baselines and the report"
    return [Row(work, "Under 2.5 GB", f"{peak / 1000:.2f} GB, {seconds:.0f} s", peak < 2500)]


def _probe(table: pandas.DataFrame, folder: str) -> tuple[float, float]:
    seconds = best_time(
        lambda: probing.run(table, model=f"{folder}/vectors.npy", quiet=True).save(f"{folder}/out"), 1
    )
    return seconds, peak_megabytes()


if __name__ == "__main__":
    print_rows(measure())
