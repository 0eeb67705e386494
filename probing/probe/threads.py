"""Threads that sleep when idle. Those of BLAS and OpenMP spin, and crawl if another process takes a core."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numpy as np  # noqa: F401 (loads its BLAS)
from threadpoolctl import ThreadpoolController, threadpool_info

Item = TypeVar("Item")
Returned = TypeVar("Returned")
blas = cache(lambda: ThreadpoolController().select(user_api="blas"))
# Read now, since the work itself holds BLAS to one thread. It follows OMP_NUM_THREADS.
THREADS = min((pool["num_threads"] for pool in threadpool_info()), default=os.cpu_count() or 1)


def in_threads(work: Callable[[Item], Returned], items: Sequence[Item]) -> Iterator[Returned]:
    """`map`, on as many threads as BLAS would use."""
    threads = min(THREADS, len(items))
    if threads <= 1:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads) as executor:
        yield from executor.map(work, items)


def chunks(rows: int, cells_per_row: float, cells: int = 2**18) -> list[slice]:
    """Runs of rows with about this many cells each: by default, what stays in a core's cache."""
    length = max(16, int(cells / max(cells_per_row, 1)))
    return [slice(start, start + length) for start in range(0, rows, length)]
