"""The factor graph of one word and its neighbours, as the index arrays that belief propagation runs on.

The values of all categories lie end to end along one axis, and the words of all sentences along another,
so nothing is padded. A variable has one *slot* for each factor that touches it: one for every other
category of its word, then one for the word before and one for the word after. All messages are then a
single (slots, values, words) tensor, and sending them is one product with a sparse matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

FROM_PREVIOUS, FROM_NEXT = -2, -1
# No entry of a table counts as further below its largest than this, which keeps every product of
# messages inside float32. Such an entry already has a probability of 1e-13.
TABLE_RANGE = 30.0


@dataclass(frozen=True)
class Chains:
    """Which words are neighbours, in sentences laid end to end."""

    sentences: int
    sentence: Tensor  # (words,)
    neighbour: Tensor  # (2, 1, words) the word before and the word after; at an edge, the word itself
    linked: Tensor  # (2, 1, words) False at an edge

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Chains":
        sentence = torch.tensor([number for number, length in enumerate(lengths) for _ in range(length)])
        word = torch.arange(len(sentence))
        beside = torch.stack([word - 1, word + 1]).clamp(0, len(word) - 1)
        neighbour = torch.where(sentence[beside] == sentence, beside, word)[:, None]
        return cls(len(lengths), sentence.to(device), neighbour.to(device), (neighbour != word).to(device))

    def among(self, words: Tensor) -> "Chains":
        """The chains of some whole sentences, given by their words."""
        return Chains.of(
            self.sentence[words].unique_consecutive(return_counts=True)[1].tolist(), words.device
        )


class FactorGraph(nn.Module):
    """The structure alone. It has no weights, and is a module only so that it moves between devices.

    Tables are given as one (2, values, values) tensor of log-weights. The first matrix holds the pairwise
    table of categories a < b as its block (a, b). The second holds the transition table of category a as
    its block (a, a), with the earlier word in the rows. Other entries are ignored.
    """

    category: Tensor  # (values,) of each value
    _segment: Tensor  # (slots × values,) which (slot, category) a row of messages belongs to
    _segment_starts: Tensor  # (slots × categories,)
    _rows: Tensor  # (slots × values,) 0, 1, 2, …
    # The sparse matrix, row by row: a row is a value that receives, an entry is a value that sends.
    _row_starts: Tensor  # (slots × values,)
    _sender: Tensor  # (entries,) a row of the cavities
    _weight: Tensor  # (entries,) a place in the flattened tables
    _table: Tensor  # (entries,) which table that place is in

    def __init__(self, sizes: Sequence[int], *, pairs: bool, transitions: bool) -> None:
        super().__init__()
        self.blocks = [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]
        self.values = sum(sizes)
        self.transitions = transitions
        self._pair_slots = len(sizes) - 1 if pairs else 0
        self.slots = self._pair_slots + 2 * transitions

        # The variables themselves need one slot's worth of segments even when there are no factors.
        segment_sizes = torch.tensor([*sizes] * max(self.slots, 1))
        segment = torch.repeat_interleave(segment_sizes)
        rows = [
            self._entries(slot, category, value)
            for slot in range(self.slots)
            for category, block in enumerate(self.blocks)
            for value in block
        ]
        entries = torch.tensor([entry for row in rows for entry in row], dtype=torch.long).reshape(-1, 3)
        buffers = {
            "category": segment[: self.values],
            "_segment": segment,
            "_segment_starts": segment_sizes.cumsum(0) - segment_sizes,
            "_rows": torch.arange(len(segment)),
            "_row_starts": torch.tensor([*accumulate(map(len, rows), initial=0)])[:-1],
            "_sender": entries[:, 0],
            "_weight": entries[:, 1],
            "_table": entries[:, 2],
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.contiguous(), persistent=False)

    def _entries(self, slot: int, receiver: int, value: int) -> list[tuple[int, int, int]]:
        """(sender, weight, table) for each term in the message that one value gets in one slot."""
        if slot < self._pair_slots:
            sender = slot + (slot >= receiver)
            matrix, reverse_slot, sender_first = 0, receiver - (receiver > sender), sender < receiver
        else:
            sender, matrix, sender_first = receiver, 1, slot == self.slots + FROM_PREVIOUS
            reverse_slot = self.slots + (FROM_NEXT if sender_first else FROM_PREVIOUS)
        table = min(sender, receiver) * len(self.blocks) + max(sender, receiver)
        entries = []
        for other in self.blocks[sender]:
            row, column = (other, value) if sender_first else (value, other)
            weight = (matrix * self.values + row) * self.values + column
            entries.append((reverse_slot * self.values + other, weight, table))
        return entries

    def log_weights(self, tables: Tensor) -> Tensor:
        """(entries,) Each table is shifted so that its largest entry is 0, which changes no probability."""
        weights = tables.flatten().index_select(0, self._weight)
        largest = weights.new_full((len(self.blocks) ** 2,), -torch.inf)
        largest.scatter_reduce_(0, self._table, weights.detach(), "amax")
        return (weights - largest[self._table]).clamp(min=-TABLE_RANGE)

    def send(self, cavities: Tensor, weights: Tensor, chains: Chains, *, at_edge: float) -> Tensor:
        """Σₓ weight(x, y) · cavity(x), for every value y in every slot: (slots, values, words) in and out."""
        # A weighted embedding bag is a sparse product that every device has, with gradients.
        sums = embedding_bag(
            self._sender, cavities.flatten(0, 1), self._row_starts, mode="sum", per_sample_weights=weights
        ).view_as(cavities)
        if self.transitions:
            # A transition's sum was taken at the sending word, and belongs to its neighbour.
            moved = sums[FROM_PREVIOUS:].clone().gather(2, chains.neighbour.expand(-1, self.values, -1))
            sums[FROM_PREVIOUS:] = torch.where(chains.linked, moved, at_edge)
        return sums

    def reduce(self, rows: Tensor, mode: str) -> Tensor:
        """The sum, mean or max over each category's values: (n × values, words) → (n × categories, words)."""
        segments = len(rows) // self.values * len(self.blocks)
        return embedding_bag(self._rows[: len(rows)], rows, self._segment_starts[:segments], mode=mode)

    def spread(self, rows: Tensor, mode: str) -> Tensor:
        """`reduce`, with the result repeated for each value."""
        return self.reduce(rows, mode).index_select(0, self._segment[: len(rows)])
