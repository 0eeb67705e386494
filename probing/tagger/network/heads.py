"""From word vectors to labels: the factor graph, and the baseline that predicts whole bundles.

Both give a loss summed over the words, and predict (words, categories) value numbers with their
probabilities.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from probing.schema.tagger_jobs import TaggerDesign
from probing.tagger.network.graph import Chains, FactorGraph
from probing.tagger.network.propagation import log_beliefs, negative_log_likelihood, propagate
from probing.tagger.vocabulary import Sentence, Vocabulary


class Head(nn.Module):
    """Knows the bundles of training, which are the only gold labels that a loss is asked about."""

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
