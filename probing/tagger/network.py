"""The tagger: an encoder, a head and its calibration; their files; and its hidden states as vectors to probe."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit
from torch import Tensor, nn
from torch.nn.functional import gelu
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from probing.data.inputs import Spans
from probing.devices import arithmetic, resolve_device
from probing.encoders.encoder import Coverage, Encoder, Site, Store, Vectors
from probing.errors import DimprobeError
from probing.io.disk import write_record
from probing.progress import Progress, no_progress
from probing.schema.tagger_jobs import TaggerDesign
from probing.tagger.card import (
    CARD_FILE,
    WEIGHTS_FILE,
    Blueprint,
    Bundle,
    Calibration,
    Sentence,
    TaggedWord,
    TaggerCard,
    Vocabulary,
    affixes,
    damaged,
    read_card,
)
from probing.tagger.factor_graph import BundleHead, FactorGraphHead

# Probabilities are clipped to this far from 0 and 1. Any closer, float32 holds only rounding.
_LEAST_DOUBT = 1e-6
# Standard deviations of the prior on a log-slope and on an offset.
_SPREAD = np.array([0.5, 1.0])


def fit_calibration(
    predicted: Sequence[TaggedWord], gold: Sequence[Bundle], vocabulary: Vocabulary
) -> Calibration:
    """Platt scaling for each label: confidence = σ(slope · logit(probability) + offset).

    A label's line is the sum of three, for all labels, its category and itself. Each is drawn towards no
    change, so a label that is rare on dev follows its category, and a tiny dev set changes little.
    """
    labels = [(name, value) for name, values in vocabulary.categories.items() for value in values]
    number = {label: index for index, label in enumerate(labels)}
    in_category = np.array([[name == category for category in vocabulary.categories] for name, _ in labels])
    parts_of_label = np.hstack([np.ones((len(labels), 1)), in_category, np.eye(len(labels))])

    given = [
        (number[name, value], word.confidence[name], truth.get(name) == value)
        for word, truth in zip(predicted, gold, strict=True)
        for name, value in word.bundle.items()
    ]
    label, probability, right = np.array(given, dtype=float).reshape(-1, 3).T
    label, odds, sign = label.astype(int), _log_odds(probability), 2 * right - 1

    def loss_and_gradient(flat: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        parts = flat.reshape(-1, 2)
        log_slope, offset = (parts_of_label @ parts)[label].T
        scaled = np.exp(log_slope) * odds
        error = expit(scaled + offset) - right
        by_label = np.stack([np.bincount(label, each, len(labels)) for each in (error * scaled, error)], 1)
        loss = np.square(parts / _SPREAD).sum() / 2 - log_expit(sign * (scaled + offset)).sum()
        return loss, (parts_of_label.T @ by_label + parts / _SPREAD**2).ravel()

    fitted = minimize(loss_and_gradient, np.zeros(2 * parts_of_label.shape[1]), jac=True, method="L-BFGS-B")
    lines = parts_of_label @ fitted.x.reshape(-1, 2)
    return {
        f"{name}={value}": (float(np.exp(log_slope)), float(offset))
        for (name, value), (log_slope, offset) in zip(labels, lines, strict=True)
    }


def calibrated(word: TaggedWord, calibration: Calibration) -> TaggedWord:
    lines = np.array([calibration[f"{name}={value}"] for name, value in word.bundle.items()]).reshape(-1, 2)
    odds = _log_odds(np.array([word.confidence[name] for name in word.bundle]))
    chances = expit(lines[:, 0] * odds + lines[:, 1])
    return TaggedWord(word.bundle, dict(zip(word.bundle, chances.tolist(), strict=True)))


def _log_odds(probability: NDArray[np.float64]) -> NDArray[np.float64]:
    return logit(probability.clip(_LEAST_DOUBT, 1 - _LEAST_DOUBT))


UNSEEN = 0
# A longer word, such as a URL, is read by its two ends, where affixes are.
LONGEST_WORD = 64
_SAMPLED_SENTENCES = 5000
# An affix occurs in few batches, so its weights are scaled up to learn faster.
_AFFIX_GAIN = 5.0


class LstmEncoder(nn.Module):
    """A character BiLSTM, whose two final states make a word's vector, then a word BiLSTM."""

    def __init__(self, design: TaggerDesign, characters: str) -> None:
        super().__init__()
        self.width = 2 * design.lstm_width
        self._entry = {character: entry for entry, character in enumerate(characters, start=1)}
        self.characters = nn.Embedding(len(characters) + 1, design.character_width)
        self.character_lstm = nn.LSTM(
            design.character_width,
            design.lstm_width,
            design.lstm_layers,
            dropout=design.dropout if design.lstm_layers > 1 else 0,
            bidirectional=True,
        )
        # One module for each layer, so that every layer's output can be probed.
        self.word_lstms = nn.ModuleList(
            nn.LSTM(self.width, design.lstm_width, bidirectional=True) for _ in range(design.lstm_layers)
        )
        self.dropout = nn.Dropout(design.dropout)

    def forward(self, sentences: Sequence[Sentence]) -> Tensor:
        return self.states(sentences)[-1]

    def states(self, sentences: Sequence[Sentence]) -> list[Tensor]:
        """(words, width) each: the character BiLSTM's vectors, then the output of each word layer."""
        states = [self._spell([form for sentence in sentences for form in sentence.forms])]
        order, batch_sizes = _time_major([len(sentence.forms) for sentence in sentences])
        order, back = order.to(states[0].device), order.argsort().to(states[0].device)
        hidden = states[0].index_select(0, order)
        for layer, lstm in enumerate(self.word_lstms):
            hidden = lstm(PackedSequence(self.dropout(hidden) if layer else hidden, batch_sizes))[0].data
            states.append(hidden.index_select(0, back))
        return states

    def _spell(self, forms: list[str]) -> Tensor:
        # Each distinct form is read once. Longest first, which is the order of the LSTM's final states.
        distinct = sorted(dict.fromkeys(forms), key=len, reverse=True)
        spellings = [[self._entry.get(character, UNSEEN) for character in _ends(form)] for form in distinct]
        spellings = [spelling or [UNSEEN] for spelling in spellings]
        order, batch_sizes = _time_major([len(spelling) for spelling in spellings])
        device = self.characters.weight.device
        entries = torch.tensor([entry for spelling in spellings for entry in spelling])[order].to(device)
        _, (final, _) = self.character_lstm(PackedSequence(self.characters(entries), batch_sizes))
        row = {form: number for number, form in enumerate(distinct)}
        rows = torch.tensor([row[form] for form in forms], device=device)
        return torch.cat([final[-2], final[-1]], dim=1).index_select(0, rows)


def _ends(form: str) -> str:
    half = LONGEST_WORD // 2
    return form if len(form) <= LONGEST_WORD else form[:half] + form[-half:]


def _time_major(lengths: list[int]) -> tuple[Tensor, Tensor]:
    """For sequences laid end to end: the order in which an LSTM reads items, and how many at each step."""
    sizes = torch.tensor(lengths)
    longest_first = sizes.argsort(descending=True, stable=True)
    places = (sizes.cumsum(0) - sizes)[longest_first] + torch.arange(max(lengths))[:, None]
    packed = pack_padded_sequence(places, sizes[longest_first])
    return packed.data, packed.batch_sizes


class FrozenEncoder(nn.Module):
    """Another model's vectors, standardised, since a few of a transformer's dimensions dwarf the rest."""

    mean: Tensor  # (width,)
    deviation: Tensor  # (width,)

    def __init__(self, design: TaggerDesign, width: int) -> None:
        super().__init__()
        self.width = width
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))
        self.dropout = nn.Dropout(design.dropout)

    def standardise(self, sentences: Sequence[Sentence]) -> None:
        vectors = _vectors(sentences[:: 1 + len(sentences) // _SAMPLED_SENTENCES])
        vectors = vectors[~vectors[:, 0].isnan()]
        if not len(vectors):
            raise DimprobeError(
                "The encoder has no vector for the training words. Choose one for these languages.",
                field="encoder",
            )
        deviation = vectors.std(0, correction=0)
        self.mean.copy_(vectors.mean(0))
        self.deviation.copy_(deviation.where(deviation > 0, 1))

    def forward(self, sentences: Sequence[Sentence]) -> Tensor:
        standard = (_vectors(sentences).to(self.mean.device) - self.mean) / self.deviation
        # A word with no vector gets the mean.
        return self.dropout(standard.nan_to_num(0))


class AffixEncoder(FrozenEncoder):
    """One hidden layer over the frozen vectors and each word's affixes, which sub-word pieces often hide."""

    def __init__(self, design: TaggerDesign, width: int, known: Sequence[str]) -> None:
        super().__init__(design, width)
        assert design.hidden_width
        self.width = design.hidden_width
        self._entry = {affix: entry for entry, affix in enumerate(known)}
        self.from_vector = nn.Linear(width, self.width)
        self.from_affixes = nn.EmbeddingBag(len(known), self.width, mode="sum")
        nn.init.zeros_(self.from_affixes.weight)

    def forward(self, sentences: Sequence[Sentence]) -> Tensor:
        hidden = self.from_vector(super().forward(sentences))
        words = [
            [self._entry[affix] for affix in affixes(form) if affix in self._entry]
            for sentence in sentences
            for form in sentence.forms
        ]
        entries = torch.tensor([*chain(*words)], dtype=torch.long, device=hidden.device)
        starts = torch.tensor([*accumulate(map(len, words[:-1]), initial=0)], device=hidden.device)
        gains = self.dropout(hidden.new_full(entries.shape, _AFFIX_GAIN))
        return self.dropout(gelu(hidden + self.from_affixes(entries, starts, gains)))


def _vectors(sentences: Sequence[Sentence]) -> Tensor:
    return torch.from_numpy(
        np.concatenate([sentence.vectors() for sentence in sentences if sentence.vectors])
    )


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
        """The calibration for this language.

        Only the target has one, since it was fitted on the target's dev sentences.
        """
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
    """Load a trained tagger. Errors name `field`, the request's field that gave the folder."""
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


@dataclass(frozen=True)
class TaggerStates(Encoder):
    """Layer 0 is the character BiLSTM's vector of a word, and layer n the output of word layer n."""

    folder: Path = field(compare=False)
    device: str = field(compare=False)

    @property
    def name(self) -> str:
        return f"tagger:{self.folder}"

    @property
    def revision(self) -> str:
        return read_card(self.folder, field="model").weights_sha256

    @property
    def layers(self) -> list[int]:
        design = read_card(self.folder, field="model").design
        if design.encoder:
            raise DimprobeError(
                f"This tagger has no hidden states of its own: it reads those of {design.encoder}. Probe that "
                "model instead.",
                field="model",
            )
        return list(range(design.lstm_layers + 1))

    @torch.no_grad()
    def encode(self, spans: Spans, sites: Sequence[Site], store: Store, progress: Progress) -> Vectors:
        if spans.written is not None:
            raise DimprobeError(
                "A tagger reads words, not whole texts or spans. Use another model.", field="model"
            )
        device = resolve_device(self.device)
        lstms = load_tagger(self.folder, device, field="model").encoder
        assert isinstance(lstms, LstmEncoder)
        store.open(dict.fromkeys(sites, (len(spans), lstms.width)))
        start = 0
        for batch in batches_in_order(list(map(Sentence, spans.by_text())), "embedding", progress):
            with arithmetic("float32", device):
                states = lstms.states(batch)
            for site in sites:
                store.write(site, start, states[site.layer].cpu().numpy())
            start += len(states[0])
        return store.finish(Coverage(np.arange(len(spans)), device=device.type))
