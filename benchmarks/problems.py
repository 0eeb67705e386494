"""Probing problems for the benchmarks: real ones on mBERT's last layer, and random ones of any size."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse

from benchmarks.harness import treebank
from probing.data.eligibility import build_tasks
from probing.operations.context import Context
from probing.operations.probe import resolve
from probing.pipeline import embed
from probing.probe.classes.target import Classes
from probing.probe.examples import Examples, Splits
from probing.schema.probe_request import ProbeSettings

CZECH_CASE = (670_000, 90_000, 90_000)


def real_problems(name: str) -> dict[str, Splits]:
    """A treebank's attributes with the paper's labels. The first call embeds it into the cache."""
    return problems(treebank(name), preset="paper")


def problems(dataset: Path, **fields: object) -> dict[str, Splits]:
    """What a request with one site would probe, by attribute."""
    request = ProbeSettings.model_validate({"dataset": str(dataset), **fields})
    experiment, (search,) = embed(resolve(request, Context()))
    tasks = build_tasks(experiment.dataset, experiment.wanted)
    return {task.attribute: search.features.splits(task) for task in tasks}


def unmeasured(splits: Splits) -> Splits:
    """A copy that remembers nothing from an earlier fit, so that each timing does all the work."""
    return Splits(splits.target, *map(replace, (splits.train, splits.dev, splits.test)))


def random_problem(values: int, sizes: tuple[int, ...], width: int, file: Path | None = None) -> Splits:
    """Correlated float32 vectors, memory-mapped from `file` if one is given."""
    generator = torch.Generator().manual_seed(0)
    total = sum(sizes)
    labels = torch.randint(values, (total,), generator=generator)
    means = 0.2 * torch.randn((values, width), generator=generator)
    factors = 0.15 * torch.randn((16, width), generator=generator)
    vectors: NDArray[np.float32] = (
        np.memmap(file, np.float32, "w+", shape=(total, width))
        if file
        else np.empty((total, width), np.float32)
    )
    for block, own in zip(torch.from_numpy(vectors).split(4096), labels.split(4096), strict=True):
        block.normal_(generator=generator).add_(means[own])
        block.addmm_(torch.randn((len(block), 16), generator=generator), factors)
    return _split(vectors, labels.numpy(), sizes)


def sparse_problem(values: int, sizes: tuple[int, ...], width: int, density: float) -> Splits:
    """Like an autoencoder's features: mostly zero, and a few of each example's depend on its value."""
    generator, total, active = np.random.default_rng(0), sum(sizes), round(width * density)
    labels, columns = generator.integers(values, size=total), generator.integers(width, size=(total, active))
    columns[:, :3] = 8 * labels[:, None] + generator.integers(12, size=(total, 3))
    cells = generator.standard_exponential(columns.size, np.float32)
    starts = np.arange(total + 1, dtype=np.int32) * active
    vectors = sparse.csr_array((cells, columns.ravel().astype(np.int32), starts), (total, width))
    vectors.sum_duplicates()
    return _split(vectors, labels, sizes)


def _split(vectors: object, labels: NDArray[np.int64], sizes: tuple[int, ...]) -> Splits:
    parts = np.split(np.arange(len(labels)), np.cumsum(sizes)[:-1])
    return Splits(
        Classes(list(range(labels.max() + 1))), *(Examples(vectors, rows, labels[rows]) for rows in parts)
    )


def as_arrays(examples: Examples) -> tuple[NDArray[np.floating], NDArray[np.int64]]:
    return examples.matrix(), examples.labels
