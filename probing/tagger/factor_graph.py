"""From word vectors to labels: a factor graph with loopy belief propagation, and a baseline over whole bundles.

The values of all categories are concatenated along one axis, and the words of all sentences along another, so nothing
is padded. A variable has one *slot* for each factor that touches it: one for every other category of its word, then
one for the word before and one for the word after. All messages are then a single (slots, values, words) tensor, and
sending them is one product with a sparse matrix.

Messages are kept as logarithms, and leave log space only for the product with the tables, after a shift by their
maximum. Each has a mean of 1, so that a factor with nothing to say sends zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding_bag

from probing.schema.tagger_jobs import TaggerDesign
from probing.tagger.card import Sentence, Vocabulary

FROM_PREVIOUS, FROM_NEXT = -2, -1
# A table's entries are clipped to this far below its largest, a probability of 1e-13. That keeps every product of
# messages inside float32.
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


TOLERANCE = 0.05
MAX_ROUNDS = 50
_WORTH_DROPPING_BELOW = 0.6


@torch.no_grad()
def propagate(graph: FactorGraph, unary: Tensor, tables: Tensor, chains: Chains) -> Tensor:
    """The log-messages from factors to variables, (slots, values, words), for `unary` (values, words).

    A round sends every message at once. A sentence stops when none of its messages moves by more than
    `TOLERANCE`, whatever the others do, so its result does not depend on its batch.
    """
    messages = unary.new_zeros(graph.slots, *unary.shape)
    if not graph.slots:
        return messages
    return _settle(graph, unary, graph.log_weights(tables).exp(), chains, messages, MAX_ROUNDS)


def _settle(
    graph: FactorGraph, unary: Tensor, weights: Tensor, chains: Chains, messages: Tensor, rounds: int
) -> Tensor:
    """Update `messages` in place, and return them."""
    moving = torch.ones_like(chains.sentence, dtype=torch.bool)
    for rounds_left in reversed(range(rounds)):
        scores = messages.sum(0).add_(unary)
        cavities = (scores.sub_(graph.spread(scores, "max")) - messages).exp_()
        sent = graph.send(cavities, weights, chains, at_edge=1).flatten(0, 1)
        step = sent.div_(graph.spread(sent, "mean")).log_().view_as(messages).sub_(messages)
        messages.addcmul_(step, moving)

        largest = unary.new_zeros(chains.sentences)
        largest.scatter_reduce_(0, chains.sentence, step.abs_().amax((0, 1)), "amax")
        moving &= (largest > TOLERANCE).index_select(0, chains.sentence)
        unsettled = int(moving.count_nonzero())
        if not unsettled:
            break
        # A CPU's time grows with the words, so it drops settled sentences. A GPU's hardly does.
        if unary.is_cpu and unsettled < _WORTH_DROPPING_BELOW * len(moving):
            keep = moving.nonzero()[:, 0]
            rest = messages.flatten(0, 1).index_select(1, keep).view(graph.slots, -1, unsettled)
            _settle(graph, unary[:, keep], weights, chains.among(keep), rest, rounds_left)
            return messages.index_copy_(2, keep, rest)
    return messages


def log_beliefs(graph: FactorGraph, unary: Tensor, messages: Tensor) -> Tensor:
    """(values, words) The approximate log-marginal of every value."""
    scores = unary + messages.sum(0)
    scores = scores - graph.spread(scores.detach(), "max")
    return scores - graph.spread(scores.exp(), "sum").log()


def negative_log_likelihood(
    graph: FactorGraph, unary: Tensor, tables: Tensor, chains: Chains, messages: Tensor, gold: Tensor
) -> Tensor:
    """log Z − score(gold), summed over sentences. `gold` is (categories, words) places on the value axis.

    log Z is Bethe's: Σᵢ log Zᵢ + Σ_f log Z_f. Here Zᵢ sums a variable's unary factor times its messages, and
    Z_f sums a table times the cavities (belief ÷ message) of its two variables. With messages and cavities
    held fixed, the gradient for any factor is its belief minus the gold indicator. Without loops, both the
    value and the gradient are exact.
    """
    beliefs = log_beliefs(graph, unary, messages)
    is_gold = torch.zeros_like(unary).scatter_(0, gold, 1)
    # Σᵢ log Zᵢ − unary(gold), since a belief is unary + messages − log Zᵢ.
    loss = ((messages.sum(0) - beliefs) * is_gold).sum()
    if not graph.slots:
        return loss

    weights = graph.log_weights(tables)
    cavities = (beliefs.detach() - messages).exp()
    joint = graph.send(cavities, weights.exp(), chains, at_edge=1) * cavities
    log_z = graph.reduce(joint.flatten(0, 1), "sum").log().sum()
    gold_score = (graph.send(is_gold.expand_as(messages), weights, chains, at_edge=0) * is_gold).sum()
    # Each factor was counted from both of its ends.
    return loss + (log_z - gold_score) / 2


class Head(nn.Module):
    """Gives a loss summed over the words, and predicts (words, categories) value numbers with their probabilities.

    It knows the bundles of training, which are the only gold labels that a loss is asked about.
    """

    values_of_bundle: Tensor  # (bundles, categories)

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._number = {frozenset(bundle.items()): number for number, bundle in enumerate(vocabulary.bundles)}
        values = torch.tensor([vocabulary.value_numbers(bundle) for bundle in vocabulary.bundles])
        self.register_buffer("values_of_bundle", values, persistent=False)

    def gold_bundles(self, sentences: Sequence[Sentence]) -> Tensor:
        bundles = [bundle for sentence in sentences for bundle in sentence.bundles]
        numbers = [self._number[frozenset(bundle.items())] for bundle in bundles]
        return torch.tensor(numbers, device=self.values_of_bundle.device)


class FactorGraphHead(Head):
    """A linear layer per language for the unary factors. Each table is a shared one plus the language's."""

    first_value: Tensor  # (categories,) where each category starts on the value axis

    def __init__(self, design: TaggerDesign, vocabulary: Vocabulary, width: int) -> None:
        super().__init__(vocabulary)
        self.graph = FactorGraph(vocabulary.sizes, pairs=design.pairwise, transitions=design.transitions)
        values, languages = self.graph.values, len(vocabulary.languages)
        self.unary = nn.ModuleList(nn.Linear(width, values) for _ in range(languages))
        self.shared_unary = nn.Linear(width, values) if design.output_layer == "joint" else None
        self.shared_tables = nn.Parameter(torch.zeros(2, values, values))
        # Separate parameters, so that Adam's momentum leaves a language alone in another's steps.
        self.language_tables = nn.ParameterList(torch.zeros(2, values, values) for _ in range(languages))
        first_value = torch.tensor([block.start for block in self.graph.blocks])
        self.register_buffer("first_value", first_value, persistent=False)

    def tables(self, language: int) -> Tensor:
        return self.shared_tables + self.language_tables[language]

    def factors(
        self, words: Tensor, sentences: Sequence[Sentence], language: int
    ) -> tuple[Tensor, Tensor, Chains]:
        """The unary log-weights (values, words), the tables, and which words are neighbours."""
        chains = Chains.of([len(sentence.forms) for sentence in sentences], words.device)
        unary = self.unary[language](words)
        if self.shared_unary:
            unary = unary + self.shared_unary(words)
        return unary.T.contiguous(), self.tables(language), chains

    def loss(self, words: Tensor, sentences: Sequence[Sentence], language: int) -> Tensor:
        gold = (self.values_of_bundle[self.gold_bundles(sentences)] + self.first_value).T
        unary, tables, chains = self.factors(words, sentences, language)
        messages = propagate(self.graph, unary, tables, chains)
        return negative_log_likelihood(self.graph, unary, tables, chains, messages, gold)

    def predict(self, words: Tensor, sentences: Sequence[Sentence], language: int) -> tuple[Tensor, Tensor]:
        unary, tables, chains = self.factors(words, sentences, language)
        return self.decode(log_beliefs(self.graph, unary, propagate(self.graph, unary, tables, chains)).exp())

    def decode(self, beliefs: Tensor) -> tuple[Tensor, Tensor]:
        """Minimum Bayes risk under Hamming loss: each variable's most probable value."""
        best = [beliefs[block.start : block.stop].max(0) for block in self.graph.blocks]
        return torch.stack([top.indices for top in best], 1), torch.stack([top.values for top in best], 1)


class BundleHead(Head):
    """One softmax over the bundles seen in training (Cotterell and Heigold, 2017)."""

    def __init__(self, design: TaggerDesign, vocabulary: Vocabulary, width: int) -> None:
        super().__init__(vocabulary)
        self.output = nn.Linear(width, len(vocabulary.bundles))
        languages = vocabulary.languages if design.output_layer == "joint" else []
        self.language_outputs = nn.ModuleList(nn.Linear(width, len(vocabulary.bundles)) for _ in languages)

    def scores(self, words: Tensor, language: int) -> Tensor:
        shared: Tensor = self.output(words)
        return shared + self.language_outputs[language](words) if self.language_outputs else shared

    def loss(self, words: Tensor, sentences: Sequence[Sentence], language: int) -> Tensor:
        return cross_entropy(self.scores(words, language), self.gold_bundles(sentences), reduction="sum")

    def predict(self, words: Tensor, sentences: Sequence[Sentence], language: int) -> tuple[Tensor, Tensor]:
        """The most probable bundle. A value's probability is that of all the bundles that have it."""
        probabilities = self.scores(words, language).softmax(1)
        values = self.values_of_bundle[probabilities.argmax(1)]
        confidence = [
            (probabilities * (chosen[:, None] == offered)).sum(1)
            for chosen, offered in zip(values.T, self.values_of_bundle.T, strict=True)
        ]
        return values, torch.stack(confidence, 1)
