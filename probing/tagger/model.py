"""The tagger: an encoder and a head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from probing.progress import Progress, no_progress
from probing.tagger.encoders import FrozenEncoder, LstmEncoder
from probing.tagger.heads import BundleHead, FactorGraphHead
from probing.tagger.records import Blueprint
from probing.tagger.vocabulary import Bundle, Sentence

BATCH_WORDS = 512


@dataclass(frozen=True)
class TaggedWord:
    bundle: Bundle
    confidence: dict[str, float]
    """The probability of each label in the bundle."""


class Tagger(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint
        design, vocabulary, frozen = blueprint.design, blueprint.vocabulary, blueprint.frozen
        self.encoder = (
            FrozenEncoder(design, frozen.width) if frozen else LstmEncoder(design, vocabulary.characters)
        )
        self.head = (
            FactorGraphHead(design, vocabulary, self.encoder.width)
            if design.architecture == "factor_graph"
            else BundleHead(vocabulary, self.encoder.width)
        )

    def loss(self, sentences: Sequence[Sentence], language: str) -> Tensor:
        """The negative log-likelihood of sentences in one language, in nats per word."""
        words = self.encoder(sentences)
        return self.head.loss(words, sentences, self._number(language)) / len(words)

    @torch.no_grad()
    def predict(
        self, sentences: Sequence[Sentence], language: str, progress: Progress = no_progress
    ) -> list[TaggedWord]:
        """Every word of the sentences, in order."""
        self.eval()
        categories = list(self.blueprint.vocabulary.categories.items())
        tagged = []
        for batch in batches_in_order(sentences, "tagging", progress):
            numbers, probabilities = self.head.predict(self.encoder(batch), batch, self._number(language))
            for row, chances in zip(numbers.tolist(), probabilities.clamp(max=1).tolist(), strict=True):
                bundle, confidence = {}, {}
                for (category, values), number, chance in zip(categories, row, chances, strict=True):
                    if number:
                        bundle[category], confidence[category] = values[number - 1], chance
                tagged.append(TaggedWord(bundle, confidence))
        return tagged

    def _number(self, language: str) -> int:
        return self.blueprint.vocabulary.languages.index(language)


def batches_in_order(
    sentences: Sequence[Sentence], stage: str, progress: Progress
) -> Iterator[list[Sentence]]:
    """Batches of a similar number of words, which bounds memory. A sentence without words is in none."""
    batch: list[Sentence] = []
    words = 0
    for done, sentence in enumerate(sentences, start=1):
        if sentence.forms:
            batch.append(sentence)
            words += len(sentence.forms)
        if batch and (words >= BATCH_WORDS or done == len(sentences)):
            yield batch
            progress(stage, done, len(sentences))
            batch, words = [], 0
