"""The tagger: an encoder and a head, and their files `tagger.json` and `model.safetensors`."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from probing.io.disk import write_record
from probing.progress import Progress, no_progress
from probing.tagger.calibration import calibrated
from probing.tagger.card import (
    CARD_FILE,
    WEIGHTS_FILE,
    Blueprint,
    Calibration,
    TaggerCard,
    damaged,
    read_card,
)
from probing.tagger.network.heads import BundleHead, FactorGraphHead
from probing.tagger.network.word_vectors import AffixEncoder, FrozenEncoder, LstmEncoder
from probing.tagger.vocabulary import Sentence, TaggedWord

BATCH_WORDS = 512


class Tagger(nn.Module):
    def __init__(self, blueprint: Blueprint, calibration: Calibration | None = None) -> None:
        super().__init__()
        self.blueprint, self.calibration = blueprint, calibration
        design, vocabulary, frozen = blueprint.design, blueprint.vocabulary, blueprint.frozen
        self.encoder: LstmEncoder | FrozenEncoder
        if not frozen:
            self.encoder = LstmEncoder(design, vocabulary.characters)
        elif design.hidden_width:
            self.encoder = AffixEncoder(design, frozen.width, vocabulary.affixes)
        else:
            self.encoder = FrozenEncoder(design, frozen.width)
        self.head = (
            FactorGraphHead(design, vocabulary, self.encoder.width)
            if design.architecture == "factor_graph"
            else BundleHead(design, vocabulary, self.encoder.width)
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
        calibration = self.calibration_for(language)
        return [calibrated(word, calibration) for word in tagged] if calibration else tagged

    def calibration_for(self, language: str) -> Calibration | None:
        """It was fitted on the target's dev sentences, and says nothing of the source."""
        return self.calibration if language == self.blueprint.vocabulary.languages[-1] else None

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


def copy_weights(tagger: Tagger) -> dict[str, torch.Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tagger.state_dict().items()}


def save_tagger(tagger: Tagger, folder: Path) -> None:
    weights = safetensors.torch.save(copy_weights(tagger))
    card = TaggerCard(
        **dict(tagger.blueprint),
        calibration=tagger.calibration,
        weights_sha256=hashlib.sha256(weights).hexdigest(),
    )
    (folder / WEIGHTS_FILE).write_bytes(weights)
    write_record(folder / CARD_FILE, card)


def load_tagger(folder: Path, device: torch.device, *, field: str = "tagger") -> Tagger:
    """`field` is the request field that named the folder."""
    card = read_card(folder, field=field)
    path = folder / WEIGHTS_FILE
    try:
        weights = path.read_bytes()
    except OSError as error:
        raise damaged(path, f"it cannot be read ({error.strerror})", field) from None
    if hashlib.sha256(weights).hexdigest() != card.weights_sha256:
        raise damaged(path, f"its checksum is not the one in {CARD_FILE}", field)
    tagger = Tagger(card, card.calibration)
    try:
        tagger.load_state_dict(safetensors.torch.load(weights))
    except (RuntimeError, SafetensorError):
        raise damaged(
            folder / CARD_FILE, f"it does not describe the weights in {WEIGHTS_FILE}", field
        ) from None
    return tagger.to(device).eval()
