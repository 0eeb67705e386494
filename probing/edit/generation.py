"""Generating text with an edit at every position."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache

from probing.data.inputs import Text
from probing.encoders.hf.hooks import Hooks
from probing.encoders.hf.models import LanguageModel
from probing.encoders.hf.runner import Runner, pack
from probing.encoders.hf.subtokens import SpanTokenizer
from probing.errors import DimprobeError
from probing.progress import Progress

# Generation takes one step for a whole batch, so it gains from more rows than a pass over whole texts does.
_GENERATION_BATCH_TOKENS = 16_384
_CACHES = ("cache", "past_key_values", "cache_params", "state")

HooksFor = Callable[[list[int]], Hooks]
"""The hooks for a batch, from the numbers of its inputs."""


@contextmanager
def steered(runner: Runner, hooks: Hooks) -> Iterator[None]:
    """Apply the hooks at every position but the first, which is a decoder's attention sink."""
    first: Tensor | None = None

    def note_first(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal first
        first = first_positions(args, kwargs)

    def sparing_first(hook: Callable[[Tensor], Tensor], state: Tensor) -> Tensor:
        edited = hook(state)
        return edited if first is None else torch.where(first.to(state.device)[..., None], state, edited)

    with (
        # A compiled model would run a graph that was traced without the hooks.
        torch.compiler.set_stance("force_eager"),
        runner.stack.register_forward_pre_hook(note_first, with_kwargs=True),
        runner.editing({site: partial(sparing_first, hook) for site, hook in hooks.items()}),
    ):
        yield


def first_positions(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Which tokens of a pass begin their text, after any padding and any cache. None if none does."""
    inputs = (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    length = next(each for each in inputs if each is not None).shape[1]
    mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    cache = next((kwargs[name] for name in _CACHES if kwargs.get(name) is not None), None)
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] > length:
        first = mask.long().cumsum(1)[:, -length:] <= 1
    elif _has_seen_tokens(cache):
        return None
    elif isinstance(mask, Tensor) and mask.ndim == 2:
        first = mask.long().cumsum(1) <= 1
    elif positions is not None:
        # With a static cache the mask has four axes. Qwen3.5 stacks several kinds of position.
        first = (positions[0] if positions.ndim == 3 else positions) == 0
    else:
        first = torch.arange(length)[None] == 0
    return first if first.any() else None


def _has_seen_tokens(cache: Any) -> bool:
    if not isinstance(cache, Cache):
        return cache is not None  # RWKV's state is a list, which is made by the first pass.
    try:
        return bool(cache.get_seq_length())
    except ValueError:  # Mamba's cache does not count its tokens.
        return cache.has_previous_state()


@dataclass(frozen=True)
class Writer:
    model: LanguageModel
    max_new_tokens: int
    temperature: float
    batch_size: int
    seed: int

    def generate(self, prompts: Sequence[list[int]], hooks: HooksFor, progress: Progress) -> list[str]:
        """What follows each prompt. Every call draws the same random numbers, so that only the edit differs."""
        runner, texts, seeds = self.model.runner, {}, count(self.seed << 20)
        ends = np.ravel(self.model.model.generation_config.eos_token_id).tolist()
        options = (
            {"do_sample": True, "temperature": self.temperature} if self.temperature else {"do_sample": False}
        )

        def length(row: int) -> int:
            return len(prompts[row]) + self.max_new_tokens

        def write(runner: Runner, rows: list[int]) -> dict[int, str]:
            torch.manual_seed(next(seeds))
            with steered(runner, hooks(rows)):
                output = runner.generate(
                    runner.collate([prompts[row] for row in rows], "left"),
                    max_new_tokens=self.max_new_tokens,
                    pad_token_id=self.model.tokenizer.padding,
                    use_cache=True,
                    num_beams=1,
                    num_return_sequences=1,
                    return_dict_in_generate=False,
                    **options,
                )
            written = output[:, max(len(prompts[row]) for row in rows) :].tolist()
            return {
                row: self._continuation(prompts[row], list(takewhile(lambda token: token not in ends, new)))
                for row, new in zip(rows, written, strict=True)
            }

        padding = sys.maxsize if runner.ignores_padding else 0
        batches = pack(
            range(len(prompts)), length, _GENERATION_BATCH_TOKENS, padding, max_load=self.batch_size
        )
        progress("generating", 0, len(prompts))
        with torch.random.fork_rng(
            devices=range(torch.cuda.device_count()) if runner.device.type == "cuda" else []
        ):
            for written in runner.map(write, batches, length):
                texts.update(written)
                progress("generating", len(texts), len(prompts))
        return [texts[row] for row in range(len(prompts))]

    def _continuation(self, prompt: list[int], new: list[int]) -> str:
        """The text that `new` adds. It is decoded after the prompt, or SentencePiece would drop its leading space."""
        decode = partial(self.model.tokenizer.decode, special_tokens=False)
        before, whole = decode(prompt[-1:]), decode([*prompt[-1:], *new])
        return whole[len(before) :] if whole.startswith(before) else decode(new)


def tokenised_prompts(tokenizer: SpanTokenizer, texts: Sequence[Text], new_tokens: int) -> list[list[int]]:
    prompts, positions = list(map(tokenizer.prompt, texts)), tokenizer.positions
    for number, tokens in enumerate(prompts, 1):
        if not tokens:
            raise DimprobeError(
                f"The model finds no sub-token in prompt {number}. Check it.", field="prompts"
            )
        if positions and len(tokens) + new_tokens > positions:
            raise DimprobeError(
                f"Prompt {number} has {len(tokens):,} sub-tokens, and with {new_tokens} new ones it is over the "
                f"{positions:,} that the model takes. Shorten it, or lower --max-new-tokens.",
                field="prompts",
            )
    return prompts
