"""Generating text with an edit at every position, and scoring it with a classifier."""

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
from probing.encoders.hf.chat import after_reasoning
from probing.encoders.hf.checkpoint import Checkpoint
from probing.encoders.hf.hooks import Hooks
from probing.encoders.hf.models import LanguageModel, StoredModel
from probing.encoders.hf.runner import Runner, pack
from probing.encoders.hf.subtokens import SpanTokenizer
from probing.errors import DimprobeError, blaming
from probing.progress import Progress
from probing.stats.intervals import Floats
from probing.wording import listing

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
    elif (
        positions is not None
    ):  # With a static cache the mask has four axes. Qwen3.5 stacks several kinds of position.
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


_MOST_LISTED = 20
ANY_LABEL = ""
"""For a judge whose verdict is its likeliest label, whichever that is."""


class Judge:
    """A text classifier that scores generations. An unsuitable one is refused at once, before anything is generated."""

    def __init__(self, checkpoint: Checkpoint, label: str | None, device: str, progress: Progress) -> None:
        self._device = device
        with blaming("judge", ("model",)):
            self._model = StoredModel(checkpoint)
            config = self._model.config
            self._labels = [str(config.id2label[number]) for number in range(config.num_labels)]
            if len(self._labels) < 2 or "ForSequenceClassification" not in str(config.architectures):
                raise DimprobeError(
                    f"{checkpoint.name} does not sort texts into classes. Give a model for text classification.",
                    field="judge",
                )
            alike = [each for each in self._labels if each.casefold() == (label or "").casefold()]
            # A dataset's class id names the judge's class of that number.
            alike = alike or [each for number, each in enumerate(self._labels) if str(number) == label]
            if not alike and label != ANY_LABEL:
                raise DimprobeError(
                    f"The judge's labels are {listing(self._labels, _MOST_LISTED)}. Say which to count, with "
                    "--judge-label.",
                    field="judge_label",
                )
            checkpoint.fetch_weights(progress)
        self.label, self.revision = (alike or self._labels)[0], checkpoint.revision

    def verdicts(self, texts: Sequence[str], progress: Progress) -> tuple[Floats, Floats]:
        """For each text, the label's probability, and 1 if it is the likeliest label."""
        scores, place = self._logits(texts, progress), self._labels.index(self.label)
        if self._model.config.problem_type == "multi_label_classification":
            chances, verdicts = scores[:, place].sigmoid(), scores[:, place] > 0
        else:
            chances, verdicts = scores.softmax(1)[:, place], scores.argmax(1) == place
        return np.array(chances.tolist()), np.array(verdicts.tolist(), float)

    def likeliest(self, texts: Sequence[str], progress: Progress) -> list[str]:
        return [self._labels[place] for place in self._logits(texts, progress).argmax(1).tolist()]

    def _logits(self, texts: Sequence[str], progress: Progress) -> Tensor:
        with blaming("judge", ("model",)):
            classifier = self._model.classifier(self._device, progress)
        tokenizer, config = self._model.tokenizer(start_token=False), self._model.config
        texts = list(map(after_reasoning, texts))
        distinct = list(dict.fromkeys(texts))
        inputs = {
            text: [*tokenizer.opening, *tokens[: tokenizer.capacity], *tokenizer.closing]
            or [tokenizer.padding]
            for text, tokens in zip(distinct, tokenizer.encode(map(str.strip, distinct)), strict=True)
        }

        def length(text: str) -> int:
            return len(inputs[text])

        def classify(runner: Runner, batch: list[str]) -> dict[str, list[float]]:
            logits = runner.logits(runner.collate([inputs[text] for text in batch]))
            return dict(zip(batch, logits.float().tolist(), strict=True))

        # A decoder's classification head finds the last token by its padding id. So batches are not padded, and a
        # model with no such id reads one text at a time.
        most = 1 if config.get_text_config().pad_token_id is None else sys.maxsize
        batches = pack(distinct, length, classifier.batch_tokens(), max_padding=0, max_load=most)
        found: dict[str, list[float]] = {}
        for logits in classifier.map(classify, batches, length):
            found |= logits
            progress("judging", len(found), len(distinct))
        return torch.tensor([found[text] for text in texts])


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
