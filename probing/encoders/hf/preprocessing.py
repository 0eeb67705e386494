"""From any kind of input to what a model is given, and to the positions that each example pools.

A new kind of input brings a `Collator` and a `Preprocessor`. Those for texts are at the end of this module.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from probing.data.inputs import Inputs, Spans
from probing.encoders.encoder import NO_SUBTOKEN, Site
from probing.encoders.hf.runner import Keywords
from probing.encoders.hf.subtokens import Pieces, SpanTokenizer, Tokenised
from probing.encoders.hf.tree_attention import Tree, TreeMask


class Piece(NamedTuple):
    """The positions `start:stop` of a window, which are pooled into an example's vector."""

    example: int
    start: int
    stop: int
    whole: int
    """How many positions the example pools in all: more, if it goes on in other windows or turns."""


@dataclass(frozen=True)
class Window:
    """One row of a batch: a whole input, or as much of a long one as the model takes."""

    content: Any
    """The input as the `Collator` takes it. For a text, its token ids."""
    length: int
    """How many positions the model makes of it."""
    pieces: list[Piece]
    nodes: NDArray[np.int64] | None = None
    """In a prefix tree, the pieces count through its texts laid end to end, and this gives each token's node."""


class Preprocessor(Protocol):
    """Cuts some inputs into windows, over one pass of a model."""

    missing_reason: str
    """Why an example may get no vector."""

    @property
    def inputs(self) -> Inputs: ...

    def costs(self) -> NDArray[np.int64]:
        """For each input, roughly its work in words, by which the pass is divided into chunks."""

    def windows(self, inputs: Sequence[int]) -> list[Window]:
        """The windows of these inputs that hold a wanted example."""

    def has_vector(self) -> NDArray[np.bool_]:
        """A mask of the examples that have a position to pool, once every input has been through `windows`."""

    def notes(self) -> list[str]:
        """What the user should know of how the inputs were read, likewise."""


@dataclass(frozen=True)
class Batch:
    """Which positions of a batch are pooled. Piece `i` pools `pooled[starts[i]:starts[i + 1]]`."""

    pieces: NDArray[np.int64]  # (pieces, 4) the fields of each `Piece`
    pooled: Tensor  # positions in the flattened batch
    starts: Tensor  # (pieces,)
    length: int
    """The positions in each row."""

    @classmethod
    def of(cls, windows: Sequence[Window]) -> Self:
        pieces = np.array([piece for window in windows for piece in window.pieces])
        longest = max(window.length for window in windows)
        rows = np.repeat(np.arange(len(windows)), [len(window.pieces) for window in windows])
        nodes = [np.arange(window.length) if window.nodes is None else window.nodes for window in windows]
        places = np.concatenate([row * longest + own for row, own in enumerate(nodes)])
        shifts = np.cumsum([0, *map(len, nodes)])[rows]
        counts = pieces[:, 2] - pieces[:, 1]
        starts = np.cumsum(counts) - counts
        pooled = places[np.arange(counts.sum()) + np.repeat(shifts + pieces[:, 1] - starts, counts)]
        return cls(pieces, torch.from_numpy(pooled), torch.from_numpy(starts), longest)


_LETTERS_IN_A_WORD = 6


@dataclass(frozen=True)
class TokenCollator:
    padding: int = 0
    """The id to pad with, which the mask hides."""
    segment_end: int | None = None
    """The id that ends the first text of a pair, for a model that is told which text each position is in."""
    is_ragged: ClassVar[bool] = False

    def collate(self, inputs: Sequence[Any], side: str = "right") -> Keywords:
        """From lists of token ids, or from prefix trees."""
        if isinstance(inputs[0], Tree):
            return {
                "input_ids": self.collate([tree.tokens for tree in inputs])["input_ids"],
                "position_ids": TokenCollator().collate([tree.depths for tree in inputs])["input_ids"],
                "attention_mask": TreeMask.of(inputs),
            }
        lengths = np.array(list(map(len, inputs)))
        positions = np.arange(lengths.max())
        mask = (positions if side == "right" else positions[::-1]) < lengths[:, None]
        tokens = np.full(mask.shape, self.padding, dtype=np.int64)
        tokens[mask] = [token for row in inputs for token in row]
        keywords = {"input_ids": tokens, "attention_mask": mask}
        is_end = (tokens == self.segment_end) & mask
        if (in_second := (is_end.cumsum(1) > is_end) & mask).any():
            keywords["token_type_ids"] = in_second
        return {name: torch.from_numpy(array.astype(np.int64)) for name, array in keywords.items()}

    def sample(self, padding: int = 0, filler: int = 0) -> Keywords:
        tokens = torch.arange(5, 11).view(2, 3)
        return {
            "input_ids": nn.functional.pad(tokens, (0, padding), value=filler),
            "attention_mask": nn.functional.pad(torch.ones_like(tokens), (0, padding)),
        }

    def shape_of(self, keywords: Keywords) -> tuple[int, int]:
        given = keywords["inputs_embeds"] if keywords.get("input_ids") is None else keywords["input_ids"]
        return given.shape[0], given.shape[1]


class TextPreprocessor:
    """Tokenises texts for a pass that reads these sites, and keeps count of what it meets."""

    missing_reason = NO_SUBTOKEN

    def __init__(self, inputs: Spans, tokenizer: SpanTokenizer, pooling: str, sites: Sequence[Site]) -> None:
        self.inputs, self._pooling = inputs, pooling
        # An SAE's features go wrong at positions that it never saw.
        sizes = [site.sae.context_size for site in sites if site.sae and site.sae.context_size]
        self.tokenizer = tokenizer.within(min(sizes)) if sizes else tokenizer
        self._sae_context = min(sizes) if self.tokenizer.capacity != tokenizer.capacity else None
        self._pieces: Pieces = {}
        self._long_texts: set[int] = set()
        self._has_vector, self._is_unknown = np.zeros((2, len(inputs)), bool)

    def costs(self) -> NDArray[np.int64]:
        if written := self.inputs.written:
            return np.array([len(text) // _LETTERS_IN_A_WORD + 1 for text in written])
        return np.diff(self.inputs.starts)

    def windows(self, inputs: Sequence[int]) -> list[Window]:
        return [
            window
            for text in self.tokenised(inputs)
            for window in windows_of(text, self.tokenizer, self._pooling, self.inputs.wanted)
        ]

    def has_vector(self) -> NDArray[np.bool_]:
        return self._has_vector

    def tokenised(self, texts: Sequence[int]) -> list[Tokenised]:
        tokenised, unknown = self.tokenizer.tokenise(self.inputs, texts, self._pieces), self.tokenizer.unknown
        for text in tokenised:
            own = slice(text.first_span, text.first_span + len(text.ranges))
            self._has_vector[own] = [start < stop for start, stop in text.ranges]
            if len(text.tokens) > (self.tokenizer.capacity or len(text.tokens)):
                self._long_texts.add(text.first_span)
            if unknown in text.tokens:
                self._is_unknown[own] = [
                    set(text.tokens[start:stop]) == {unknown} for start, stop in text.ranges
                ]
        return tokenised

    def notes(self) -> list[str]:
        notes, capacity = [], self.tokenizer.capacity
        too_long = {form for form, tokens in self._pieces.items() if capacity and len(tokens) > capacity}
        if too_long:
            taker = "the SAE" if self._sae_context else "the model"
            cut = sum(form in too_long for form in self.inputs.forms)
            notes.append(f"Words cut to the {capacity} sub-tokens that {taker} takes: {cut:,}.")
        if self._sae_context and self._long_texts:
            notes.append(
                f"Texts read in windows of the {self._sae_context} sub-tokens that the SAE was trained on: "
                f"{len(self._long_texts):,} of {self.inputs.input_count:,}."
            )
        if unknown := np.count_nonzero(self._is_unknown):
            what = "Words" if self.inputs.written is None else "Examples"
            notes.append(
                f"{what} that the model reads as its unknown token: {unknown:,} of {len(self.inputs):,}."
            )
        return notes


def windows_of(
    text: Tokenised, tokenizer: SpanTokenizer, pooling: str = "mean", wanted: NDArray[np.bool_] | None = None
) -> Iterator[Window]:
    """One window for a text that fits, and overlapping ones otherwise.

    They give each sub-token about a quarter of a window or more on either side.
    """
    pooled = [stretch for stretch in text.pooled(pooling) if wanted is None or wanted[stretch[0]]]
    cuts, capacity = text.cuts, tokenizer.capacity or len(text.tokens)
    margin, start, last = capacity // 4, 0, len(cuts) - 1
    while start < last and pooled:
        left = bisect_left(cuts, max(cuts[start] - margin, cuts[start + 1] - capacity))
        right = bisect_right(cuts, cuts[left] + capacity) - 1
        stop = right if right == last else max(start + 1, bisect_right(cuts, cuts[right] - margin) - 1)
        low, high, shift = cuts[start], cuts[stop], len(tokenizer.opening) - cuts[left]
        pieces = [
            Piece(span, max(first, low) + shift, min(end, high) + shift, whole)
            for span, first, end, whole in pooled
            if first < high and low < end
        ]
        if pieces:
            tokens = [*tokenizer.opening, *text.tokens[cuts[left] : cuts[right]], *tokenizer.closing]
            yield Window(tokens, len(tokens), pieces)
        start = stop
