"""A model's own loss on labelled examples, and its gradient by every dimension of some sites."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from probing.data.dataset import LabelledSpans
from probing.data.inputs import Spans
from probing.data.media import Media
from probing.edit.edits import Editor
from probing.encoders.encoder import Site
from probing.encoders.hf.hooks import Hooks
from probing.encoders.hf.media import MediaPreprocessor
from probing.encoders.hf.models import LanguageModel
from probing.encoders.hf.runner import Runner, keep_freed_memory, pack
from probing.encoders.hf.subtokens import Pieces, Tokenised
from probing.errors import DimprobeError
from probing.progress import Progress
from probing.stats.intervals import Floats

# A whole text is scored on this many sub-tokens at most, and a word on this many of those that follow it.
_MOST_SCORED, _FOLLOWING = 128, 16
# A word is read after this many sub-tokens of context, and by a masked model before as many.
_CONTEXT = 96
_SHARE_MASKED = 0.15
# Backpropagation keeps about this many residual widths for each block and token.
_WIDTHS_KEPT = 40
_FEWEST_OF_A_VALUE = 8
_SUMS = ("pooled", "pooled squared", "scores", "scores squared", "activations", "slopes", "products")
# On a CPU a batch's logits should fit in the memory that `keep_freed_memory` keeps.
_MOST_BATCH_TOKENS = {"cpu": 150, "cuda": 8192}

Found = TypeVar("Found")


@dataclass(frozen=True)
class Passage:
    """One example as a model is given it. `changed`, `pooled` and `scored` are positions."""

    example: int
    tokens: Any
    """Token ids, or what a processor made of a picture or a recording."""
    changed: list[int]
    """Where an ablation acts."""
    pooled: list[int]
    """Whose mean stands for the example, as it does for a probe."""
    scored: list[int]
    targets: list[int]
    """The sub-token that each scored position should predict. For a classifier, the one class."""
    positions: int | None = None
    """How many a classifier makes of its input."""


def passages_of(
    model: LanguageModel, spans: Spans, examples: Iterable[int], pooling: str, *, to_write: bool = False
) -> list[Passage]:
    """A passage for each example that has something to score.

    A whole text is changed everywhere, and scored on its own sub-tokens. A word or a span is changed alone, and
    scored on what follows. With `to_write` it is scored on itself, and changed wherever that can matter. A masked model
    is scored on what is masked: a word, or some of a text.
    """
    passages, pieces = [], Pieces()
    for example in examples:
        number = int(spans.input_of(np.array(example)))
        (text,) = model.tokenizer.tokenise(spans, [number], pieces)
        own = _positions(text, example, "mean")
        if model.tokenizer.is_chat and model.tokenizer.text_format.tokens == "all":
            own = list(model.tokenizer.said(spans.text(number))[1])
        is_whole = spans.written is not None and spans.forms[example] == spans.written[number]
        if own:
            passages.append(_passage(model, example, text, own, pooling, is_whole or to_write, is_whole))
    return [each for each in passages if each.scored]


def classified(runner: Runner, media: Media, classes: Mapping[int, int], pooling: str) -> list[Passage]:
    """A passage for each example, given with its class. Of a long recording, only the first window is used."""
    preprocessor, passages = MediaPreprocessor(media, runner.collator, pooling), []
    for example, target in classes.items():
        content, length, real = preprocessor.parts(example)[0]
        pooled = list(range(*preprocessor.pooled(example, real)))
        passages.append(Passage(example, content, list(range(real)), pooled, [0], [target], length))
    return passages


def _positions(text: Tokenised, example: int, pooling: str) -> list[int]:
    return [
        at for span, start, stop, _ in text.pooled(pooling) if span == example for at in range(start, stop)
    ]


def _passage(
    model: LanguageModel,
    example: int,
    text: Tokenised,
    own: list[int],
    pooling: str,
    scores_itself: bool,
    is_whole: bool,
) -> Passage:
    """`own` are the example's positions in its text."""
    tokenizer, is_masked = model.tokenizer, model.kind == "masked"
    own = own[-_MOST_SCORED:] if pooling == "last" else own[:_MOST_SCORED]
    pooled = _positions(text, example, pooling)
    after = 0 if scores_itself else _CONTEXT if is_masked else _FOLLOWING
    stop = min(len(text.tokens), max(own[-1], pooled[-1] if pooling == "last" else 0) + 1 + after)
    start = max(0 if is_whole else own[0] - _CONTEXT, stop - (tokenizer.capacity or stop), 0)
    tokens = [*tokenizer.opening, *text.tokens[start:stop], *(tokenizer.closing if is_masked else [])]

    def placed(positions: Iterable[int]) -> list[int]:
        return [at - start + len(tokenizer.opening) for at in positions if start <= at < stop]

    # A decoder's first position is its attention sink, which is never changed.
    everywhere = [at for at in placed(range(start, stop)) if at or is_masked]
    changed = everywhere if scores_itself else [at for at in placed(own) if at]
    pooled = placed(pooled) or placed(own)
    if not is_masked:
        predicted = placed(own if scores_itself else range(own[-1] + 1, stop))
        scored = [at - 1 for at in predicted if changed and at > (0 if is_whole else changed[0])]
        # What leads to a word is the state before it.
        pooled = scored if scores_itself and not is_whole else pooled
        return Passage(example, tokens, changed, pooled, scored, [tokens[at + 1] for at in scored])
    hidden = placed(own)
    if is_whole:
        count = math.ceil(_SHARE_MASKED * len(hidden))
        hidden = sorted(np.random.default_rng(example).permutation(hidden)[:count].tolist())
    masked = [tokenizer.mask if at in hidden else token for at, token in enumerate(tokens)]
    return Passage(example, masked, changed, pooled, hidden, [tokens[at] for at in hidden])


def marked(batch: Sequence[Passage], positions: Literal["changed", "pooled", "scored"]) -> Tensor:
    """A mask of these positions in a batch: (inputs, positions)."""
    mask = torch.zeros(len(batch), max(map(_length, batch)), dtype=torch.bool)
    for row, passage in enumerate(batch):
        mask[row, getattr(passage, positions)] = True
    return mask


def _length(passage: Passage) -> int:
    return passage.positions or len(passage.tokens)


def in_batches(
    runner: Runner,
    passages: Sequence[Passage],
    work: Callable[[Runner, list[Passage]], Found],
    kept_floats: int = 0,
) -> Iterator[Found]:
    """What `work` makes of each batch, longest first. `kept_floats` is what it holds for a token, beyond the logits."""
    logits = 3 * getattr(runner.model.config.get_text_config(), "vocab_size", 1)
    most = _MOST_BATCH_TOKENS.get(runner.device.type, _MOST_BATCH_TOKENS["cpu"])
    keep_freed_memory()
    return runner.map(
        work,
        pack(passages, _length, runner.batch_tokens(logits + kept_floats, most), runner.max_padding),
        _length,
    )


def token_losses(
    runner: Runner, batch: Sequence[Passage], hooks: Hooks, *, gradient: bool = False
) -> list[Tensor]:
    """Each passage's loss at each of its scored positions, in nats."""
    keywords, scored = runner.collate([each.tokens for each in batch]), marked(batch, "scored")
    if batch[0].positions:
        logits = runner.logits(keywords, hooks, gradient=gradient)
    else:  # The head is the costliest layer, so it gets only the positions that are scored.
        only_scored = {Site(runner.depth): lambda state: state[scored.to(state.device)][None]}
        logits = runner.logits(keywords, hooks, only_scored, gradient=gradient)[0]
    targets = torch.tensor([target for each in batch for target in each.targets], device=logits.device)
    return list(
        cross_entropy(logits.float(), targets, reduction="none").split([len(each.scored) for each in batch])
    )


def losses(
    runner: Runner, passages: Sequence[Passage], hooks: Callable[[list[Passage]], Hooks]
) -> list[Floats]:
    """`token_losses` of any number of passages, in their order. `hooks` gives those for a batch."""

    def score(runner: Runner, batch: list[Passage]) -> dict[int, Floats]:
        found = token_losses(runner, batch, hooks(batch))
        return {id(passage): own.double().cpu().numpy() for passage, own in zip(batch, found, strict=True)}

    found = ChainMap(*in_batches(runner, passages, score))
    return [found[id(passage)] for passage in passages]


@dataclass(frozen=True)
class Gradients:
    """What one forward and one backward pass tell of a batch. Each matrix is (passages, dimensions)."""

    passages: list[Passage]
    pooled: Tensor
    """The mean activation over the pooled positions."""
    activations: Tensor
    """Like those below, a sum over the changed positions."""
    slopes: Tensor
    """The gradient of the passage's summed loss."""
    products: Tensor
    """The activation times that gradient."""

    @property
    def scores(self) -> Floats:
        """The gradient of each passage's log-likelihood by a constant that is added to the dimension.

        It is divided by the root of the length, which gives long and short texts the same variance.
        """
        return -self.slopes.numpy() / np.sqrt([[len(each.scored)] for each in self.passages])


def gradients_of(
    runner: Runner, editor: Editor, passages: Sequence[Passage], progress: Progress
) -> Iterator[Gradients]:
    """A batch at a time, for all the editor's dimensions."""

    def differentiate(runner: Runner, batch: list[Passage]) -> Gradients:
        states: dict[Site, Tensor] = {}

        def watch(site: Site, state: Tensor) -> Tensor:
            # A view would not do: the model must go on from the very tensor that is kept.
            states[site] = state.clone() if state.requires_grad else state.detach().requires_grad_()
            return states[site]

        with torch.enable_grad():
            hooks = {site: partial(watch, site) for site in editor.widths}
            loss = torch.cat(token_losses(runner, batch, hooks, gradient=True)).sum()
        found = torch.autograd.grad(loss, [states[site] for site in editor.widths])
        changed, pooled = (
            marked(batch, name).to(runner.device, torch.float32)[:, None] for name in ("changed", "pooled")
        )
        weights, sums = torch.cat([pooled / pooled.sum(2, keepdim=True), changed], 1), []
        for site, gradient in zip(editor.widths, found, strict=True):
            state, gradient = (
                each.detach().flatten(0, 1).to(runner.device) for each in (states.pop(site), gradient)
            )
            values, slopes = (
                each.unflatten(0, (len(batch), -1))
                for each in (editor.read(site, state), editor.slopes(site, state, gradient))
            )
            if values.shape[1] == changed.shape[2]:
                sums.append(torch.cat([weights @ values, changed @ slopes, changed @ (values * slopes)], 1))
            else:  # A convolutional network's lower grids are finer, and are changed whole.
                mean = values.mean(1)
                sums.append(
                    torch.stack([mean, mean * changed.sum(2), slopes.sum(1), (values * slopes).sum(1)], 1)
                )
        return Gradients(batch, *torch.cat(sums, 2).cpu().unbind(1))

    kept = _WIDTHS_KEPT * runner.depth * runner.width(Site(runner.depth)) + 4 * max(editor.widths.values())
    kept += 3 * sum(width for site, width in editor.widths.items() if site.component == "experts")
    done = 0
    progress("ranking by effect", done, len(passages))
    for found in in_batches(runner, passages, differentiate, kept):
        if not found.slopes.isfinite().all():
            raise DimprobeError(
                "The model's gradient is NaN or infinite. Use precision 'float32'.", field="precision"
            )
        yield found
        progress("ranking by effect", done := done + len(found.passages), len(passages))


class Moments:
    """Running sums of `Gradients` for each value of a label. Their size does not grow with the examples."""

    def __init__(self, values: int, width: int) -> None:
        self.examples, self.changed, self.scored = np.zeros((3, values, 1))
        self._sums = {name: np.zeros((values, width)) for name in _SUMS}

    def add(self, found: Gradients, labels: Mapping[int, int]) -> None:
        """`labels` gives each example's value."""
        members = np.eye(len(self.examples))[[labels[each.example] for each in found.passages]].T
        sizes = np.array([(1, len(each.changed), len(each.scored)) for each in found.passages], float)
        for total, own in zip((self.examples, self.changed, self.scored), sizes.T, strict=True):
            total += members @ own[:, None]
        pooled, slopes, scores = found.pooled.double().numpy(), found.slopes.numpy(), found.scores
        rows = pooled, pooled**2, scores, scores**2, found.activations.numpy(), slopes, found.products.numpy()
        for name, own in zip(_SUMS, rows, strict=True):
            self._sums[name] += members @ own

    @property
    def means(self) -> Floats:
        """Each value's mean of its examples' pooled activations: (values, dimensions)."""
        return self._sums["pooled"] / self.examples

    def level(self, values: NDArray[np.bool_]) -> Floats:
        """The mean activation over the changed positions of these values' examples."""
        return self._sums["activations"][values].sum(0) / self.changed[values].sum()

    def rise(self, level: Floats, values: NDArray[np.bool_]) -> Floats:
        """To first order, how much setting each dimension to its level raises these values' mean loss."""
        total = level * self._sums["slopes"][values].sum(0) - self._sums["products"][values].sum(0)
        return total / self.scored[values].sum()

    def gap(self, name: Literal["pooled", "scores"], weights: Floats) -> tuple[Floats, Floats]:
        """A contrast of the values' means, and the variance over all the examples."""
        sums, count = self._sums[name], self.examples.sum()
        variance = self._sums[f"{name} squared"].sum(0) / count - (sums.sum(0) / count) ** 2
        return weights @ (sums / self.examples), variance.clip(min=0)


def balanced(part: LabelledSpans, most: int, seed: int) -> dict[int, int]:
    """A random sample of about `most` examples, as many of each value. Returns their labels, by example."""
    generator, values = np.random.default_rng(seed), np.unique(part.labels).tolist()
    each = max(most // len(values), _FEWEST_OF_A_VALUE)
    drawn = ((value, generator.permutation(part.spans[part.labels == value])[:each]) for value in values)
    return {example: value for value, examples in drawn for example in examples.tolist()}
