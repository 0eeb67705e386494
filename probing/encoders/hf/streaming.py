"""A whole dataset through the model and into a store, a chunk of inputs at a time.

One thread preprocesses the next chunk and another writes the last batch while the model runs. Memory does not grow
with the dataset.
"""

import random
import sys
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from probing.encoders.encoder import NO_SUBTOKEN, NO_VECTOR, Coverage, Site, Store, Vectors, check_finite
from probing.encoders.hf.pooling import DensePool, FeaturePool, Pooled, SumPool
from probing.encoders.hf.preprocessing import Batch, Preprocessor, Window
from probing.encoders.hf.runner import Runner, pack
from probing.errors import DimprobeError
from probing.probe.screening import RunningSums
from probing.progress import Progress

# The words of a chunk, which are sorted by length together. That is also the most work that a kill can lose.
_CHUNK_WORDS = {"cpu": 16_384, "cuda": 131_072}
_WRITES_IN_FLIGHT = 3
_BATCH_BYTES = 2**28
"""Of one batch's rows. Each batch in flight from a GPU pins that much of the host's memory."""
_PRECISION_SAMPLE_TEXTS = 32
Pools = Mapping[Site, DensePool | FeaturePool | SumPool]
Output = tuple[Batch, list[Pooled]]


@dataclass
class Stream:
    name: str
    runner: Runner
    preprocessor: Preprocessor
    sites: Sequence[Site]
    pooling: str
    vectors_type: str
    may_overlap: bool
    """Whether two batches may run at once. A caller's own hooks may keep state from layer to layer."""

    def __post_init__(self) -> None:
        self.inputs = self.preprocessor.inputs
        self._batch_tokens, self._max_padding = self.runner.batch_tokens(), self.runner.max_padding
        self._batch_rows = sys.maxsize

    def encode(self, store: Store, progress: Progress) -> Vectors:
        """Every site, in one pass over the texts that the store does not have yet."""
        widths = self.runner.widths([replace(site, columns=None) for site in self.sites])
        widths |= {site: len(site.columns) for site in self.sites if site.columns}
        wanted = np.ones(len(self.inputs), bool) if self.inputs.wanted is None else self.inputs.wanted
        rows = wanted.cumsum() - 1
        dense = {
            site: DensePool(site, self.pooling, store, rows, self.vectors_type)
            for site in self.sites
            if not site.sae
        }
        sparse = {
            site: FeaturePool(dictionary, self.pooling, len(self.inputs))
            for site, dictionary in self.runner.dictionaries(self.sites).items()
        }
        row_bytes = np.dtype(self.vectors_type).itemsize * sum(widths[site] for site in dense)
        self._batch_rows = _BATCH_BYTES // max(row_bytes, 1)
        first = store.open({site: (int(wanted.sum()), widths[site]) for site in dense}, self.vectors_type)
        for chunk in self._chunks(0, first):
            self.preprocessor.windows(chunk)  # An earlier attempt stored these, but not what the notes count.
        self._write_from(first, {**dense, **sparse}, store, progress)
        if not (has_vector := self.preprocessor.has_vector()).any():
            raise DimprobeError(
                f"{self.name} finds no sub-token in any of the text. Check the text.", field="model"
            )
        explained = [share for pool in sparse.values() if (share := pool.explained_variance()) is not None]
        coverage = Coverage(
            np.where(has_vector & wanted, rows, NO_VECTOR),
            NO_SUBTOKEN,
            [*self.preprocessor.notes(), *self.runner.notes(self.sites[0])],
            self._precision_notes(rows) if dense and self.runner.precision != "float32" else {},
            min(explained, default=None),
            self.runner.device.type,
        )
        return store.finish(coverage, {site: pool.matrix() for site, pool in sparse.items()})

    def sum(self, weights: Any, progress: Progress) -> list[RunningSums]:
        pools = {site: SumPool(self.pooling, weights) for site in self.sites}
        self._write_from(0, pools, Store(), lambda _, done, total: progress("screening", done, total))
        return [pool.on_host() for pool in pools.values()]

    def _write_from(self, first: int, pools: Pools, store: Store, progress: Progress) -> None:
        _keep_freed_memory()
        done, total = int(self.inputs.starts[first]), len(self.inputs)
        progress("embedding", done, total)
        writes: deque[Future[None]] = deque()
        checkpoints: list[Future[None]] = []
        # A checkpoint waits for the disk, so it has its own thread, and the next chunk's writes go on meanwhile.
        with ThreadPoolExecutor(1) as disk, ThreadPoolExecutor(1) as syncing:
            for stop, batches in self._prepared_chunks(first):
                with closing(self._run(self.runner, batches, pools)) as outputs:
                    for part, pooled in outputs:
                        writes.append(disk.submit(self._write, pools, part, *_to_host(pooled)))
                        while len(writes) > _WRITES_IN_FLIGHT:
                            writes.popleft().result()
                        done = min(done + len(part.starts), int(self.inputs.starts[stop]))
                        progress("embedding", done, total)
                # A failed write must surface before its chunk is recorded as done.
                while writes:
                    writes.popleft().result()
                for earlier in checkpoints:
                    earlier.result()
                checkpoints = [syncing.submit(store.checkpoint, stop)]
            for last in checkpoints:
                last.result()
        progress("embedding", total, total)

    def _chunks(self, first: int, stop: int) -> list[range]:
        words, cuts = np.cumsum([0, *self.preprocessor.costs()]), [first]
        size = _CHUNK_WORDS.get(self.runner.device.type, _CHUNK_WORDS["cpu"])
        while cuts[-1] < stop:
            cuts.append(min(stop, int(np.searchsorted(words, words[cuts[-1]] + size))))
        return [range(*bounds) for bounds in pairwise(cuts)]

    def _prepared_chunks(self, first: int) -> Iterator[tuple[int, list[list[Window]]]]:
        """Each chunk's end and batches, made while the chunk before it is in the model."""
        chunks = self._chunks(first, self.inputs.input_count)
        with ThreadPoolExecutor(1) as preparing:
            ahead = deque(preparing.submit(self._batches, chunk) for chunk in chunks[:1])
            for number, chunk in enumerate(chunks, 1):
                ahead.extend(preparing.submit(self._batches, later) for later in chunks[number : number + 1])
                yield chunk.stop, ahead.popleft().result()

    def _batches(self, inputs: Sequence[int]) -> list[list[Window]]:
        windows = self.preprocessor.windows(inputs)
        return pack(
            windows,
            _length,
            self._batch_tokens,
            self._max_padding,
            load=lambda window: len(window.pieces),
            max_load=self._batch_rows,
        )

    def _run(self, runner: Runner, batches: list[list[Window]], pools: Pools) -> Generator[Output]:
        """What each pool makes of each batch."""

        def pooled(runner: Runner, windows: list[Window]) -> Output:
            batch, keywords = Batch.of(windows), runner.collate([window.content for window in windows])
            return batch, runner.read(
                keywords, list(pools), lambda site, state: pools[site].pool(state, batch)
            )

        # An SAE's pool keeps running totals, which two threads must not update at once.
        may_overlap = self.may_overlap and not any(site.sae for site in pools)
        return runner.map(pooled, batches, _length, may_overlap=may_overlap)

    def _write(
        self, pools: Pools, batch: Batch, pooled: list[Pooled], copies: list[torch.cuda.Event]
    ) -> None:
        for copied in copies:
            copied.synchronize()
        for (site, pool), (rows, peaks) in zip(pools.items(), pooled, strict=True):
            remedy = "Check the model's weights, and use precision 'float32'."
            check_finite(peaks.numpy()[:, None], batch.pieces[:, 0], self.name, site, self.inputs, remedy)
            if not site.sae and (largest := float(peaks.max())) > float(np.finfo(self.vectors_type).max):
                raise DimprobeError(
                    f"{self.name} reaches {largest:.3g} at layer {site.layer}, which {self.vectors_type} cannot hold. "
                    "Use vectors_type 'float32'.",
                    field="vectors_type",
                )
            pool.keep(rows, batch)

    def _precision_notes(self, row_of_span: NDArray[np.int64]) -> dict[int, str]:
        """How far each layer is from float32, on a seeded sample of the texts."""
        spans = (
            np.arange(len(self.inputs)) if self.inputs.wanted is None else np.flatnonzero(self.inputs.wanted)
        )
        texts = np.unique(self.inputs.input_of(spans)).tolist()
        batches = self._batches(random.Random(0).sample(texts, min(len(texts), _PRECISION_SAMPLE_TEXTS)))

        pools = {site: DensePool(site, self.pooling, Store(), row_of_span, "float32") for site in self.sites}

        def embed_sample(precision: str) -> list[Tensor]:
            parts = [rows for _, rows in self._run(self.runner.at(precision), batches, pools)]
            return [torch.cat([each.rows for each in layer]) for layer in zip(*parts, strict=True)]

        return {
            site.layer: f"In {self.runner.precision}, layer {site.layer} differs from float32 by a relative error of "
            f"{float((fast - exact).norm() / exact.norm()):.1e}, measured on {len(exact):,} vectors."
            for site, fast, exact in zip(
                pools, embed_sample(self.runner.precision), embed_sample("float32"), strict=False
            )
        }


def _length(window: Window) -> int:
    return window.length


def _keep_freed_memory() -> None:
    """glibc keeps twice the largest block that it has freed, up to 64 MiB, and returns the rest to the system.

    Without this, every layer of every batch faults its activations in anew: a twentieth of a CPU's time.
    """
    np.empty(31 * 2**20, np.uint8)


def _to_host(pooled: list[Pooled]) -> tuple[list[Pooled], list[torch.cuda.Event]]:
    """Start copying from the GPUs. Only the writing thread waits for the copies."""
    copies = [Pooled(*(tensor.to("cpu", non_blocking=True) for tensor in each)) for each in pooled]
    gpus = {each.rows.device for each in pooled if each.rows.is_cuda}
    return copies, [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]
