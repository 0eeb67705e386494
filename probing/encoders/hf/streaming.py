"""A whole dataset through the model, pooled to one row for each example and written to a store.

One thread preprocesses the next chunk and another writes the last batch while the model runs. Memory does not grow
with the dataset.
"""

import random
import sys
import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from probing.encoders.encoder import NO_VECTOR, Coverage, Site, Store, Vectors, check_finite
from probing.encoders.hf.prefix_tree import batches_of, length_of
from probing.encoders.hf.preprocessing import Batch, Preprocessor, Window
from probing.encoders.hf.runner import Runner, keep_freed_memory
from probing.encoders.sae.dictionary import Dictionary
from probing.errors import DimprobeError
from probing.probe.prefilter import RunningSums
from probing.progress import Progress


class Pooled(NamedTuple):
    """What a pool makes of a batch, on the model's device."""

    rows: Tensor
    peaks: Tensor  # (pieces,)
    """Each piece's largest absolute value, or NaN. The host checks these for overflow without reading the rows."""


def _peaks(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(1), -rows.amin(1))


def _pooled(state: Tensor, batch: Batch, pooling: str) -> Tensor:
    """(pieces, width), on the state's device."""
    if state.shape[1] != batch.length:
        # A picture's grid is finer in the lower layers of a convolutional network.
        whole = state[:, {"first": slice(1), "last": slice(-1, None)}.get(pooling, slice(None))].float()
        return whole.amax(1) if pooling == "max" else whole.mean(1)
    pooled, starts = (tensor.to(state.device, non_blocking=True) for tensor in (batch.pooled, batch.starts))
    return embedding_bag(
        pooled, state.flatten(0, 1).float(), starts, mode="max" if pooling == "max" else "mean"
    )


class DensePool:
    """Pools a site's own dimensions. Rows go to the store as soon as they are whole."""

    def __init__(
        self, site: Site, pooling: str, store: Store, row_of_span: NDArray[np.int64], dtype: str
    ) -> None:
        self._site, self._pooling, self._store, self._row_of_span = site, pooling, store, row_of_span
        self._dtype = getattr(torch, dtype)
        self._columns = None if site.columns is None else torch.tensor(site.columns)
        self._unfinished: dict[int, tuple[int, NDArray[np.float32]]] = {}

    def pool(self, state: Tensor, batch: Batch) -> Pooled:
        if self._columns is not None:
            state = state.index_select(-1, self._columns.to(state.device, non_blocking=True))
        rows = _pooled(state, batch, self._pooling)
        return Pooled(rows.to(self._dtype), _peaks(rows))

    def keep(self, rows: Tensor, batch: Batch) -> None:
        spans, starts, stops, wholes = batch.pieces.T
        array, places, is_whole = rows.numpy(), self._row_of_span[spans], stops - starts == wholes
        for piece in np.flatnonzero(~is_whole):
            self._join(
                places[piece], array[piece].astype(np.float32), stops[piece] - starts[piece], wholes[piece]
            )
        whole = np.flatnonzero(is_whole)
        breaks = np.flatnonzero((np.diff(places[whole]) != 1) | (np.diff(whole) != 1)) + 1
        for run in np.split(whole, breaks) if len(whole) else ():
            self._store.write(self._site, places[run[0]], array[run[0] : run[-1] + 1])

    def _join(self, place: int, row: NDArray[np.float32], size: int, whole: int) -> None:
        if place in self._unfinished:
            before, earlier = self._unfinished.pop(place)
            row = (
                np.maximum(earlier, row)
                if self._pooling == "max"
                else (before * earlier + size * row) / (before + size)
            )
            size += before
        if size < whole:
            self._unfinished[place] = size, row
        else:
            self._store.write(self._site, place, row[None])


class SumPool:
    """Running sums of a site's rows, which stay on its device. A piece of a long span counts as its share of it."""

    def __init__(self, pooling: str, weights: Any) -> None:
        self._pooling, self._weights = pooling, weights
        self._running, self._one_at_a_time = RunningSums(), threading.Lock()

    def pool(self, state: Tensor, batch: Batch) -> Pooled:
        """Add the batch to the sums.

        One that is rerun for lack of memory counts twice in the counts too, so means hold.
        """
        rows, (spans, starts, stops, wholes) = _pooled(state, batch, self._pooling), batch.pieces.T
        weights = torch.from_numpy(self._weights[spans].toarray().T * ((stops - starts) / wholes)).float()
        with self._one_at_a_time, torch.autocast(rows.device.type, enabled=False):
            self._running.add(weights.to(rows.device, non_blocking=True), rows)
        return Pooled(rows.new_empty(0), _peaks(rows))

    def keep(self, rows: Tensor, batch: Batch) -> None:
        """Nothing is left to keep."""

    def on_host(self) -> RunningSums:
        running = RunningSums()
        vars(running).update({name: tensor.cpu().numpy() for name, tensor in vars(self._running).items()})
        return running


class FeaturePool:
    """Pools an SAE's features. Each sub-token is encoded before pooling, and the features are kept sparse."""

    def __init__(self, dictionary: Dictionary, pooling: str, spans: int) -> None:
        self._dictionary, self._is_max, self._spans = dictionary, pooling == "max", spans
        self._kept: list[tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.float32]]] = []
        # Over the inputs, in float64 on the SAE's device: each dimension's squared error, squares and sum.
        self._totals: Any = 0
        self._tokens = 0

    def pool(self, state: Tensor, batch: Batch) -> Pooled:
        """The features that fire, as rows of (piece, feature, value), and rows of zeros.

        Unless a fixed number fires, the device is waited for once a block, to learn how many do.
        """
        dictionary, width = self._dictionary, self._dictionary.width
        inputs = dictionary.prepared(state.flatten(0, 1)[batch.pooled.to(state.device, non_blocking=True)])
        owners = np.repeat(np.arange(len(batch.pieces)), batch.pieces[:, 2] - batch.pieces[:, 1])
        piece_of_token = torch.from_numpy(owners).to(inputs.device, non_blocking=True)
        cells, values, totals = [], [], self._totals
        for block, pieces in zip(
            inputs.split(dictionary.block_rows), piece_of_token.split(dictionary.block_rows), strict=True
        ):
            fired = dictionary.fire(block)
            totals = totals + _totals(block, dictionary.decode(fired, block))
            tokens, numbers = fired._indices()
            cells.append(pieces[tokens] * width + numbers)
            values.append(fired._values())
        distinct, pooled = _merged(torch.cat(cells), torch.cat(values), self._is_max)
        rows = torch.stack([distinct // width, distinct % width, pooled.double()], dim=1)
        sizes = pooled.new_zeros(len(batch.pieces)).scatter_reduce_(
            0, distinct // width, pooled.abs(), "amax"
        )
        peaks = sizes.index_add_(
            0, piece_of_token, 0 * _peaks(inputs)
        )  # A NaN among the inputs may fire nothing.
        # Updated last, since a batch that runs out of memory is run again.
        self._totals, self._tokens = totals, self._tokens + len(inputs)
        return Pooled(rows, peaks)

    def keep(self, rows: Tensor, batch: Batch) -> None:
        pieces, features, values = rows[rows[:, 2] != 0].numpy().T
        spans, _, _, wholes = batch.pieces[pieces.astype(np.int64)].T
        values = values if self._is_max else values / wholes
        self._kept.append((spans.astype(np.int32), features.astype(np.int32), values.astype(np.float32)))

    def matrix(self) -> Any:
        """(spans, features), in CSR."""
        spans, features, values = map(np.concatenate, zip(*self._kept, strict=True))
        self._kept.clear()
        if self._is_max:  # The pieces of one span would otherwise be added.
            width = self._dictionary.width
            cells, largest = _merged(
                torch.from_numpy(spans.astype(np.int64) * width + features), torch.from_numpy(values), True
            )
            fires = largest != 0
            (spans, features), values = np.divmod(cells[fires].numpy(), width), largest[fires].numpy()
        return scipy.sparse.csr_array((values, (spans, features)), (self._spans, self._dictionary.width))

    def explained_variance(self) -> float | None:
        if not (self._tokens and self._dictionary.sae.reconstructs):
            return None
        squared_error, squares, sums = self._totals.cpu().split(self._dictionary.input_width)
        variance = float((squares - sums.square() / self._tokens).sum())
        return 1 - float(squared_error.sum()) / variance if variance > 0 else None


def _totals(inputs: Tensor, reconstruction: Tensor) -> Tensor:
    """Squares are summed around the mean, since float32 would lose a small variance beside a large mean."""
    mean = inputs.mean(0)
    errors, spread = ((inputs - other).square_().sum(0).double() for other in (reconstruction, mean))
    sums = len(inputs) * mean.double()
    return torch.cat([errors, spread + sums * mean, sums])


def _merged(cells: Tensor, values: Tensor, is_max: bool) -> tuple[Tensor, Tensor]:
    """Merge the values of equal cells, and pad with zeros. An output of fixed size needs no wait for the GPU."""
    cells, order = cells.sort(stable=True)
    index = (cells.diff(prepend=cells[:1]) != 0).cumsum(0)
    merged = torch.zeros_like(values).scatter_reduce_(0, index, values[order], "amax" if is_max else "sum")
    return torch.zeros_like(cells).scatter_(0, index, cells), merged


# The words of a chunk, which are sorted by length together. That is also the most work that a kill can lose.
_CHUNK_WORDS = {"cpu": 16_384, "cuda": 131_072}
_WRITES_IN_FLIGHT = 3
_BATCH_BYTES = 2**28
"""The most bytes in one batch's pooled rows. Each batch in flight from a GPU pins that much of the host's memory."""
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
        # Experts' neurons are laid out for every token, though each token passes few of them.
        experts = self.runner.widths(
            [replace(site, columns=None) for site in self.sites if site.component == "experts"]
        )
        self._batch_tokens = min(
            self.runner.batch_tokens(floats) for floats in {None, *(4 * each for each in experts.values())}
        )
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
            # An earlier attempt stored these vectors, but the notes still need their counts.
            self.preprocessor.windows(chunk)
        self._write_from(first, {**dense, **sparse}, store, progress)
        if not (has_vector := self.preprocessor.has_vector()).any():
            raise DimprobeError(
                f"{self.name} finds no sub-token in any of the text. Check the text.", field="model"
            )
        explained = [share for pool in sparse.values() if (share := pool.explained_variance()) is not None]
        coverage = Coverage(
            np.where(has_vector & wanted, rows, NO_VECTOR),
            self.preprocessor.missing_reason,
            [*self.preprocessor.notes(), *self.runner.notes(self.sites[0])],
            self._precision_notes(rows) if dense and not self.runner.is_exact else {},
            min(explained, default=None),
            self.runner.device.type,
        )
        return store.finish(coverage, {site: pool.matrix() for site, pool in sparse.items()})

    def sum(self, weights: Any, progress: Progress) -> list[RunningSums]:
        pools = {site: SumPool(self.pooling, weights) for site in self.sites}
        self._write_from(0, pools, Store(), lambda _, done, total: progress("screening", done, total))
        return [pool.on_host() for pool in pools.values()]

    def _write_from(self, first: int, pools: Pools, store: Store, progress: Progress) -> None:
        keep_freed_memory()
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
        return batches_of(
            self.runner, self.preprocessor.windows(inputs), self._batch_tokens, self._batch_rows
        )

    def _run(self, runner: Runner, batches: list[list[Window]], pools: Pools) -> Generator[Output]:
        """What each pool makes of each batch."""

        def pooled(runner: Runner, windows: list[Window]) -> Output:
            batch, keywords = Batch.of(windows), runner.collate([window.content for window in windows])
            return batch, runner.read(
                keywords, list(pools), lambda site, state: pools[site].pool(state, batch), batch.pooled
            )

        # An SAE's pool keeps running totals, which two threads must not update at once.
        may_overlap = self.may_overlap and not any(site.sae for site in pools)
        return runner.map(pooled, batches, length_of, may_overlap=may_overlap)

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

        def embed_sample(runner: Runner) -> list[Tensor]:
            parts = [rows for _, rows in self._run(runner, batches, pools)]
            return [torch.cat([each.rows for each in layer]) for layer in zip(*parts, strict=True)]

        return {
            site.layer: f"In {self.runner.arithmetic}, layer {site.layer} differs from float32 arithmetic by a "
            f"relative error of {float((fast - exact).norm() / exact.norm()):.1e}, measured on {len(exact):,} vectors."
            for site, fast, exact in zip(
                pools, embed_sample(self.runner), embed_sample(self.runner.exact()), strict=False
            )
        }


def _to_host(pooled: list[Pooled]) -> tuple[list[Pooled], list[torch.cuda.Event]]:
    """Start copying from the GPUs. Only the writing thread waits for the copies."""
    copies = [Pooled(*(tensor.to("cpu", non_blocking=True) for tensor in each)) for each in pooled]
    gpus = {each.rows.device for each in pooled if each.rows.is_cuda}
    return copies, [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]
