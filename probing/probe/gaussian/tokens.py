"""Reading examples as tensors, in blocks, with repeats merged into weights."""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from probing.probe.examples import Examples

# On a CPU a block should stay in cache; on a GPU it should fill the chip.
_BLOCK_CELLS = {"cpu": 2**20, "cuda": 2**25}


def block_length(cells_per_token: int, device: torch.device) -> int:
    return max(16, _BLOCK_CELLS[device.type] // max(cells_per_token, 1))


class Tokens:
    """The distinct (vector, value) pairs among some examples, each weighted by how often it occurs."""

    def __init__(self, examples: Examples, device: torch.device) -> None:
        values = int(examples.labels.max(initial=0)) + 1
        pairs, counts = np.unique(examples.rows * values + examples.labels, return_counts=True)
        # The CPU kernel takes one logarithm for each run of equal weights.
        order = np.argsort(counts, kind="stable")
        rows, labels = np.divmod(pairs[order], values)
        self.device = device
        self.labels = torch.from_numpy(labels).to(device)  # (tokens,)
        self.weights = torch.from_numpy(counts[order]).to(device, torch.float64)  # (tokens,)
        self._rows = torch.from_numpy(rows)
        vectors = examples.vectors
        if examples.is_sparse:
            vectors, self._rows = vectors[rows].toarray(), torch.arange(len(rows))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            self._vectors = torch.from_numpy(vectors)

    def __len__(self) -> int:
        return len(self._rows)

    def chunks(self, cells_per_token: int) -> Iterator[slice]:
        length = block_length(cells_per_token, self.device)
        return (slice(start, start + length) for start in range(0, len(self), length))

    def block(self, tokens: slice | Tensor) -> Tensor:
        """A float64 copy of these tokens' vectors, on the device."""
        return self._gather(self._rows[tokens]).double()

    def column(self, dimension: int) -> Tensor:
        """(tokens,) in float64, on the device."""
        return self._vectors[:, dimension].index_select(0, self._rows).to(self.device).double()

    def columns(self, dimensions: Tensor, tokens: slice = slice(None)) -> Tensor:
        """(tokens, dimensions) in float64, on the device."""
        rows, dimensions = self._rows[tokens], dimensions.to(self._vectors.device)
        # Cell by cell is slow, so past a few columns it pays to take whole rows first.
        if len(dimensions) > self._vectors.shape[1] // 8:
            cells = self._vectors[rows].index_select(1, dimensions)
        else:
            cells = self._vectors[rows[:, None], dimensions]
        return cells.to(self.device).double()

    def pin(self) -> None:
        """On a GPU, keep the vectors there: selection reads them at every step."""
        if self.device.type != "cpu":
            blocks = [self._gather(self._rows[chunk]) for chunk in self.chunks(self._vectors.shape[1])]
            self._vectors, self._rows = torch.cat(blocks), torch.arange(len(self), device=self.device)

    def _gather(self, rows: Tensor) -> Tensor:
        if self._vectors.device.type == self.device.type:
            return self._vectors.index_select(0, rows)
        staged = torch.empty((len(rows), self._vectors.shape[1]), dtype=self._vectors.dtype, pin_memory=True)
        return torch.index_select(self._vectors, 0, rows, out=staged).to(self.device, non_blocking=True)
