"""A close look at a few dimensions: their activation on every sub-token, and the vocabulary that they write."""

import copy
import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from torch import Tensor, nn

from probing.data.inputs import Spans
from probing.encoders.encoder import Address, Site
from probing.encoders.hf.checkpoint import shards
from probing.encoders.hf.experts import Mixture
from probing.encoders.hf.hooks import block_lists, projection
from probing.encoders.hf.prefix_tree import batches_of, length_of
from probing.encoders.hf.preprocessing import Batch, TextPreprocessor, Window, windows_of
from probing.encoders.hf.runner import Runner, pack
from probing.encoders.hf.subtokens import SpanTokenizer, Tokenised
from probing.errors import DimprobeError

_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out|decoder|vocab_projector)\.weight|(output|head)\.weight")


def at_the_head(runner: Runner, site: Site, changes: Tensor, norm: nn.Module | None) -> Tensor | None:
    """What these changes to the site's state add to the head's input, each up to a positive factor."""
    stack, kind = runner.stack, site.component
    steps: list[nn.Module] = []
    if site.sae and not site.sae.reconstructs:
        pass  # A transcoder writes what the MLP would have.
    elif ":" in kind:
        return None
    elif kind in ("mlp", "experts", "attention"):
        block = next(iter(block_lists(stack, runner.depth).values()))[site.layer - 1]
        if kind == "experts" and (mixture := Mixture.of(block)):
            changes = mixture.written(changes)
        else:
            branch = replace(site, component="mlp" if kind == "experts" else kind)
            steps += dict.fromkeys([projection(stack, block, branch.component), runner.branch_end(branch)])
    if norm and site != Site(runner.depth):  # The last residual is read after the final norm.
        steps.append(norm)
    for step in steps:
        # Subtracting the output for 0 removes the norm's bias, and leaves its centring, scaling and gain.
        inputs = torch.cat([changes, torch.zeros_like(changes[:1])])
        outputs = step(inputs.to(next(step.parameters(), stack.get_input_embeddings().weight)))
        changes = (outputs[:-1] - outputs[-1]).float()
    return changes


def stored_unembedding(weights: Path) -> Tensor | None:
    """The head's matrix alone, from a checkpoint's files."""
    for file in (weights.with_name(name) for name in shards(weights)):
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as tensors:
                if name := next(filter(_HEAD.fullmatch, tensors.keys()), None):
                    return tensors.get_tensor(name)
        else:
            pickled = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            if name := next(filter(_HEAD.fullmatch, pickled), None):
                return pickled[name]
    return None


def final_norm(runner: Runner) -> nn.Module | None:
    """The last norm to run in a pass, which is not always the last that the model lists."""
    run: list[nn.Module] = []
    with runner.one_pass_at_a_time, ExitStack() as hooks:
        for module in runner.stack.modules():
            if type(module).__name__.endswith("Norm"):
                hooks.enter_context(module.register_forward_pre_hook(lambda norm, _: run.append(norm)))
        runner.sample_output()
    return run[-1] if run else None


_LONGEST_CHARACTER = 4  # bytes


class Speller:
    def __init__(self, tokenizer: SpanTokenizer) -> None:
        self._tokenizer, self._word_start = tokenizer._tokenizer, tokenizer._word_start
        self.size = len(self._tokenizer)
        (self._plain,) = tokenizer.encode(["a"])

    def spelt(self, spans: Spans, text: int, tokens: list[int]) -> list[str]:
        """Each sub-token's part of the text. The first sub-token of a split character has it, and the rest nothing.

        The text's own characters are used where they line up, since decoding may lose case, accents and spacing.
        """
        is_words = spans.written is None
        strings = (
            [spans.written[text]]
            if spans.written
            else [self._word_start + form for form in spans.in_text(text)]
        )
        if not (self._tokenizer.is_fast and tokens):
            return self._decoded(tokens)
        encoded = self._tokenizer(
            strings,
            add_special_tokens=False,
            return_offsets_mapping=True,
            split_special_tokens=True,
            verbose=False,
        )
        if [token for ids in encoded["input_ids"] for token in ids] != tokens:
            return self._decoded(tokens)
        parts: list[str] = []
        for string, offsets in zip(strings, encoded["offset_mapping"], strict=True):
            cuts = [0, *accumulate((end for _, end in offsets[:-1]), max), len(string)] if offsets else []
            space = " " if is_words and not self._word_start and bool(parts) else ""
            parts += [
                (space if at == 0 else "") + string[start:end]
                for at, (start, end) in enumerate(pairwise(cuts))
            ]
        return parts

    def entry(self, token: int) -> str:
        """The token as it would appear in a text, with a space if it starts a word.

        Part of a character keeps its raw name.
        """
        text = self._going_on([token])
        return text if text and "\ufffd" not in text else self._tokenizer.convert_ids_to_tokens(token)

    def _decoded(self, tokens: list[int]) -> list[str]:
        parts, done = [], 0
        for stop in range(1, len(tokens) + 1):
            text = self._going_on(tokens[done:stop]) if done else self._decode(tokens[:stop])
            if not text.endswith("\ufffd") or stop - done >= _LONGEST_CHARACTER or stop == len(tokens):
                parts += [text, *[""] * (stop - done - 1)]
                done = stop
        return parts

    def _going_on(self, tokens: list[int]) -> str:
        """Decode tokens as if in the middle of a text. At its start, many tokenizers would drop the leading space."""
        return self._decode([*self._plain, *tokens]).removeprefix(self._decode(self._plain))

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


_TEXTS_AT_ONCE, _CELLS_AT_ONCE = 256, 2**26


@dataclass(frozen=True)
class Trace:
    text: int
    tokenised: Tokenised
    activations: NDArray[np.float32]  # (sub-tokens, addresses)


class Columns:
    """Reads a few dimensions at every position of any input."""

    def __init__(self, addresses: Sequence[Address], runner: Runner) -> None:
        self._runner, self._count = runner, len(addresses)
        self._places: dict[Site, list[int]] = {}
        for place, address in enumerate(addresses):
            self._places.setdefault(address.site, []).append(place)
        self._indices = {
            site: torch.tensor([addresses[place].index for place in places], device=runner.device)
            for site, places in self._places.items()
        }
        self._widths = runner.widths(list(self._places))
        self._dictionaries = runner.dictionaries(list(self._places))

    def read(self, runner: Runner, inputs: Sequence[Any]) -> Iterator[tuple[list[int], Tensor]]:
        """For each site, its addresses' places, and their activations: (inputs, positions, addresses)."""
        columns = runner.read(runner.collate(inputs), list(self._places), self._columns)
        return zip(self._places.values(), columns, strict=True)

    def vocabulary(self, count: int) -> list[tuple[list[str], list[str]]]:
        """For each address, the sub-tokens that it promotes and suppresses. Only a language model has any."""
        return [([], [])] * self._count

    def _columns(self, site: Site, state: Tensor) -> Tensor:
        indices, dictionary = self._indices[site], self._dictionaries.get(site)
        if not dictionary:
            return state.index_select(-1, indices.to(state.device)).float()
        blocks = dictionary.prepared(state.flatten(0, 1)).split(dictionary.block_rows)
        features = [dictionary.encode(block).index_select(1, indices).to_dense() for block in blocks]
        return torch.cat(features).unflatten(0, state.shape[:2])


class Lens(Columns):
    """Reads a few dimensions on every sub-token. `unembedding` is the head's weights, (vocabulary, width), if any."""

    def __init__(
        self,
        addresses: Sequence[Address],
        runner: Runner,
        tokenizer: SpanTokenizer,
        pooling: str,
        unembedding: Tensor | None,
    ) -> None:
        super().__init__(addresses, runner)
        self._tokenizer, self.pooling, self._unembedding = tokenizer, pooling, unembedding
        self.speller = Speller(tokenizer)

    def traces(self, spans: Spans, texts: Sequence[int]) -> Iterator[Trace]:
        """Each text's activations. Texts are read in the same windows as for probing, a few at a time."""
        preprocessor = TextPreprocessor(spans, self._tokenizer, self.pooling, list(self._places))
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            chunk = texts[first : first + _TEXTS_AT_ONCE]
            tokenised = preprocessor.tokenised(chunk)
            parts = pack(
                tokenised, lambda text: len(text.tokens), _CELLS_AT_ONCE // self._count, in_order=True
            )
            found = (each for part in parts for each in self._activations(part, preprocessor.tokenizer))
            yield from map(Trace, chunk, tokenised, found)

    def _activations(self, tokenised: list[Tokenised], tokenizer: SpanTokenizer) -> list[NDArray[np.float32]]:
        found = [np.empty((len(text.tokens), self._count), np.float32) for text in tokenised]
        # Each window counts as one example, whose rows of its text's activations are `targets[example]`.
        windows: list[Window] = []
        targets: list[NDArray[np.float32]] = []
        for text, activations in zip(tokenised, found, strict=True):
            as_one_span, done = replace(text, ranges=[(0, len(text.tokens))], turns=()), 0
            for window in windows_of(as_one_span, tokenizer):
                (piece,) = window.pieces
                windows.append(replace(window, pieces=[piece._replace(example=len(targets))]))
                targets.append(activations[done : (done := done + piece.stop - piece.start)])
        batches = batches_of(self._runner, windows, self._runner.batch_tokens())
        list(self._runner.map(partial(self._fill, targets), batches, length_of))
        return found

    def cutting_conversations(self) -> Self:
        """A lens that reads a conversation of any length, in windows, where probing would refuse it."""
        lens = copy.copy(self)
        lens._tokenizer = copy.copy(self._tokenizer)
        lens._tokenizer.cuts_conversations = True
        return lens

    @property
    def special_tokens(self) -> list[int]:
        return list(self._tokenizer.special)

    @torch.inference_mode()
    def vocabulary(self, count: int) -> list[tuple[list[str], list[str]]]:
        """For each address, at most `count` sub-tokens that it promotes and as many that it suppresses.

        Any direction has highest logits. A sub-token is listed only if its row of the head is nearer to the
        direction than any row would be to a random one, 99 times in 100. Among V rows of width d, that takes a
        cosine above sqrt(2 ln(100 V) / d). Both lists are empty where no direct path is known.
        """
        ends = super().vocabulary(count)
        if (unembedding := self._unembedding) is None:
            return ends
        norm = final_norm(self._runner)
        written: dict[int, Tensor] = {}
        for site, places in self._places.items():
            changes = at_the_head(self._runner, site, self._directions(site), norm)
            if changes is not None and changes.shape[1] == unembedding.shape[1]:
                written |= dict(zip(places, changes, strict=True))
        if not written:
            return ends
        vectors = torch.stack(list(written.values())).to(unembedding.device, torch.float32)
        rows = unembedding[: self.speller.size]  # A head often has spare rows, which no token has trained.
        mean = rows.mean(0, dtype=torch.float32)  # Raising every logit alike changes no prediction.
        logits = torch.cat([vectors @ (block.float() - mean).T for block in rows.split(2**14)], 1)
        by_chance = math.sqrt(2 * math.log(100 * len(rows)) / rows.shape[1])

        def standing_out(vector: Tensor, logits: Tensor) -> list[str]:
            tokens = logits.topk(min(count, len(rows) // 2)).indices
            cosines = torch.cosine_similarity(rows[tokens].float() - mean, vector[None])
            return list(map(self.speller.entry, tokens[cosines > by_chance].tolist()))

        for place, vector, own in zip(written, vectors, logits, strict=True):
            ends[place] = standing_out(vector, own), standing_out(-vector, -own)
        return ends

    def _directions(self, site: Site) -> Tensor:
        """What one unit of each dimension adds to the site's state."""
        indices, width = self._indices[site], self._widths[site]
        if dictionary := self._dictionaries.get(site):
            units = torch.eye(len(indices), device=indices.device)
            any_input = torch.arange(width, device=indices.device).float().expand(len(indices), -1)
            return dictionary.decode_change(units, indices, any_input)
        return torch.nn.functional.one_hot(indices, width).float()

    def _fill(self, targets: list[NDArray[np.float32]], runner: Runner, windows: list[Window]) -> None:
        batch = Batch.of(windows)
        rows = np.empty((len(batch.pooled), self._count), np.float32)
        for places, own in self.read(runner, [window.content for window in windows]):
            rows[:, places] = own.flatten(0, 1).cpu()[batch.pooled].numpy()
        if not np.isfinite(rows).all():
            raise DimprobeError(
                "The model gives a NaN or an infinite value on one of the cards' texts. Check its weights, and use "
                "precision 'float32'.",
                field="model",
            )
        for example, own_rows in zip(
            batch.pieces[:, 0], np.split(rows, batch.starts[1:].numpy()), strict=True
        ):
            targets[example][:] = own_rows
