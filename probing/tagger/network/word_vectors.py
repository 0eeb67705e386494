"""Turning sentences into one vector per word, with the words of a batch end to end."""

from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from probing.errors import DimprobeError
from probing.schema.tagger_jobs import TaggerDesign
from probing.tagger.vocabulary import Sentence, affixes

UNSEEN = 0
# A longer word, such as a URL, is read by its two ends, where affixes are.
LONGEST_WORD = 64
_SAMPLED_SENTENCES = 5000
# An affix is in few steps, so its weights are scaled up to move further in each.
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
