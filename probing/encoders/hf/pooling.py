"""From the states of a batch's sub-tokens to one row for each span."""

import threading
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag

from probing.encoders.encoder import Site, Store
from probing.encoders.hf.preprocessing import Batch
from probing.encoders.sae.dictionary import Dictionary
from probing.probe.screening import RunningSums


class Pooled(NamedTuple):
    """What a pool makes of a batch, on the model's device."""

    rows: Tensor
    peaks: Tensor  # (pieces,)
    """Each piece's largest absolute number, or NaN. The host checks these, and need not read the rows."""


def _peaks(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(1), -rows.amin(1))


def _pooled(state: Tensor, batch: Batch, pooling: str) -> Tensor:
    """(pieces, width), on the state's device."""
    pooled, starts = (tensor.to(state.device, non_blocking=True) for tensor in (batch.pooled, batch.starts))
    return embedding_bag(
        pooled, state.flatten(0, 1).float(), starts, mode="max" if pooling == "max" else "mean"
    )


class DensePool:
    """A site's own dimensions. Rows go to the store as soon as they are whole."""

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
        """A batch that comes again for lack of memory is counted twice, in the counts as in the sums."""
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
    """An SAE's features. Each sub-token is encoded, and then they are pooled. Nothing is ever dense for long."""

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
        # Last, since running out of memory makes a batch come again.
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
    """Each cell once, and then zeros: an output of the input's size needs no wait for the device."""
    cells, order = cells.sort(stable=True)
    index = (cells.diff(prepend=cells[:1]) != 0).cumsum(0)
    merged = torch.zeros_like(values).scatter_reduce_(0, index, values[order], "amax" if is_max else "sum")
    return torch.zeros_like(cells).scatter_(0, index, cells), merged
