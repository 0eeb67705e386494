"""A batch of pairs, scored with some dimensions taken from the other prefix's run, or from the mean.

A pair's score D is the log-probability of its answer less that of the other answer. A set's probability is
the sum of its members'.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from probing.edit.edits import Edit
from probing.edit.prompts import Prompt, Trial, Where
from probing.edit.reruns import Editable, Place, Rerun
from probing.stats.bootstrap import Floats


class _Scored:
    def __init__(
        self, editable: Editable, prompts: Sequence[Prompt], owners: Sequence[int], spots: Sequence[Place]
    ) -> None:
        reads = [
            ((row, at), choice, sign, owners[row])
            for row, prompt in enumerate(prompts)
            for at, choice, sign in prompt.reads
        ]
        places, choices, signs, pairs = zip(*reads, strict=True)
        # Where both answers are read at the same places, the softmax's denominator cancels.
        words = sorted(set(chain.from_iterable(choices))) if len(prompts) == len(set(owners)) else None
        distinct = {place: number for number, place in enumerate(dict.fromkeys(places))}
        self.run = Rerun(editable, [prompt.tokens for prompt in prompts], spots, list(distinct), words)
        columns = [torch.tensor(np.searchsorted(words, choice) if words else choice) for choice in choices]
        self._columns = pad_sequence(columns, batch_first=True, padding_value=-1).to(self.run.device)
        self._places, self._signs, self._pairs = (
            torch.tensor(each, device=self.run.device)
            for each in ([distinct[place] for place in places], signs, pairs)
        )
        self.unchanged = self.of(self.run.unchanged)

    def of(self, logits: Tensor) -> Tensor:
        members = logits[self._places[:, None], self._columns].masked_fill(self._columns < 0, -torch.inf)
        terms = (members.logsumexp(1) - logits.logsumexp(1)[self._places]) * self._signs
        return terms.new_zeros(int(self._pairs[-1]) + 1).index_add(0, self._pairs, terms)


class PatchedBatch:
    """`clean` and `other` are each pair's D before any patch, and where a full recovery would bring it."""

    def __init__(
        self, editable: Editable, trials: Sequence[Trial], position: Where, mean: Tensor | None
    ) -> None:
        self.trials = trials
        prompts = [prompt for trial in trials for prompt in trial.prompts]
        owners = [number for number, trial in enumerate(trials) for _ in trial.prompts]
        spots = [(row, at) for row, prompt in enumerate(prompts) for at in prompt.positions(position)]
        self._own, self._owners = (
            _Scored(editable, prompts, owners, spots),
            torch.tensor([owners[row] for row, _ in spots]),
        )
        self.offsets = [at - prompts[row].last for row, at in spots]
        self.values, self.clean = self._own.run.values, _array(self._own.unchanged)
        if prompts[0].other:
            counterparts = [(row, prompts[row].sources[at]) for row, at in spots]
            other = _Scored(
                editable, [prompt.other for prompt in prompts if prompt.other], owners, counterparts
            )
            self.sources, self.other = other.run.values, _array(other.unchanged)
        else:
            self.sources = self.values if mean is None else mean.expand_as(self.values)
            self.other = np.zeros_like(self.clean)

    def patched(self, dimensions: list[int] | None = None) -> Floats:
        """Each pair's D with these dimensions patched, or all."""
        sources = self.sources if dimensions is None else self.sources[:, dimensions]
        return _array(self.preferences(Edit("set", dimensions, sources)))

    def kept(self, dimensions: list[int]) -> Floats:
        """Each pair's D with all but these dimensions patched. They compute what they will from what reaches them."""
        strength = self.values.new_ones(self.values.shape[1])
        strength[dimensions] = 0
        return _array(self.preferences(Edit("set", None, self.sources, strength)))

    def effects(self) -> Floats:
        """For each dimension, by how much patching it alone would lower the sum of D, to first order."""
        return self._slopes(None, self.sources, self.sources.shape[1:])

    def effects_by_spot(self, dimensions: list[int]) -> Floats:
        """The same for each patched sub-token by itself: (spots, these dimensions)."""
        return self._slopes(dimensions, self.sources[:, dimensions], (len(self.sources), len(dimensions)))

    def movable(self) -> NDArray[np.bool_]:
        """The dimensions that a patch would change at all."""
        return (self.sources != self.values).any(0).cpu().numpy()

    def pooled(self, rows: Tensor) -> NDArray[np.float32]:
        """`values` or `sources`, averaged over each pair's patched positions."""
        sums = torch.zeros(len(self.trials), rows.shape[1]).index_add(0, self._owners, rows.cpu())
        return (sums / self._owners.bincount()[:, None]).numpy()

    @torch.enable_grad()
    def _slopes(self, dimensions: list[int] | None, sources: Tensor, shape: Sequence[int]) -> Floats:
        strength = sources.new_zeros(shape, requires_grad=True)
        total = self.preferences(Edit("set", dimensions, sources, strength)).sum()
        return -_array(torch.autograd.grad(total, strength)[0])

    def preferences(self, edit: Edit) -> Tensor:
        """Each pair's D under any edit of the patched positions."""
        return self._own.of(self._own.run.logits(edit))


class Patcher:
    """Some sites and a position. Under ablation it first takes the mean there, over the training pairs."""

    def __init__(self, editable: Editable, train: Sequence[Trial], position: Where) -> None:
        self._editable, self._position = editable, position
        self._mean: Tensor | None = None
        if not train[0].prompts[0].other:
            totals = [(batch.values.sum(0), len(batch.values)) for batch in self.batches(train)]
            sums, counts = zip(*totals, strict=True)
            self._mean = torch.stack(sums).sum(0) / sum(counts)

    def batches(self, trials: Sequence[Trial]) -> Iterator[PatchedBatch]:
        """Of like length, and so not in the order given."""
        for _, alike in groupby(
            sorted(trials, key=lambda trial: (len(trial.prompts), _longest(trial))),
            lambda trial: len(trial.prompts),
        ):
            patched = partial(PatchedBatch, self._editable, position=self._position, mean=self._mean)
            yield from self._editable.batches(patched, alike, _longest, lambda trial: len(trial.prompts))


def _longest(trial: Trial) -> int:
    return max(len(prompt.tokens) for prompt in trial.prompts)


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().double().numpy()
