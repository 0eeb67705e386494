"""Steering: move a result's dimensions while the model writes, beside three controls.

selected:  x[D] ← x[D] + strength · (the value's mean − the others' mean)
random:    the same numbers, added to other dimensions of the same layers, drawn anew for each prompt
dense:     the same difference of means, over the whole residual at one layer
none:      the model as it is
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, product
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from probing.data.inputs import Text
from probing.devices import resolve_device
from probing.edit.basis import HELD_OUT_TEXTS, spans_of
from probing.edit.edits import Edit, Editor
from probing.edit.generation import Judge, Scored, Writer, steered
from probing.encoders.cache import cached_vectors
from probing.encoders.encoder import NO_VECTOR, Layout, Site
from probing.encoders.hf.hooks import Hooks
from probing.encoders.hf.runner import Runner
from probing.encoders.hf.subtokens import SpanTokenizer
from probing.encoders.hf.transformer import Transformer
from probing.encoders.reader import features_at
from probing.errors import DimprobeError
from probing.outcomes.steer import SteerOutcome
from probing.progress import Progress, in_parts, no_progress
from probing.schema.edits import SteeringBasis, SteerMethod, SteerResult, SteerSettings
from probing.schema.results import Result, Software
from probing.stats.intervals import Floats, ratio_interval, share_interval
from probing.wording import listing

_MOST_LISTED = 20


@dataclass(frozen=True)
class Aim:
    """Where to steer, as weights on the values' means. Their sum is the shift to add or, to erase, the point to set."""

    weights: Floats  # (values,)
    erases: bool = False

    @classmethod
    def of(cls, toward: str | None, result: Result, counts: list[int]) -> Self:
        """The aim for a value, a number, "low" or "high". With None, it erases."""
        shares = np.array(counts) / sum(counts)
        if toward is None:
            return cls(shares, erases=True)
        if not result.values and toward.casefold() not in ("low", "high"):
            return cls(_along_the_line(toward, result, shares))
        value = _place_of(toward, result)
        weights = -shares / (1 - shares[value])
        weights[value] = 1
        return cls(weights)

    def edit(self, dimensions: list[int] | None, means: Floats) -> Edit:
        """The edit at strength 1. `means` is (values, dimensions)."""
        return Edit("set" if self.erases else "add", dimensions, torch.tensor(self.weights @ means).float())


def _place_of(toward: str, result: Result) -> int:
    if not result.values:
        return 0 if toward.casefold() == "low" else -1
    alike = [value for value in result.values if value.casefold() == toward.casefold()]
    if toward not in result.values and len(alike) != 1:
        raise DimprobeError(
            f"{result.attribute} has no value {toward!r}. Its values are {listing(result.values, _MOST_LISTED)}.",
            field="toward",
        )
    return result.values.index(toward if toward in result.values else alike[0])


def _along_the_line(toward: str, result: Result, shares: Floats) -> Floats:
    """Weights that move from the mean label to this number, along the least-squares line through the ranges' means."""
    try:
        number = float(toward)
    except ValueError:
        number = math.nan
    low, high = result.ranges[0].low, result.ranges[-1].high
    if not low <= number <= high:
        raise DimprobeError(
            f"{result.attribute} is a number from {low:g} to {high:g}. Give one of those, high or low; to go "
            "further, raise the strength.",
            field="toward",
        )
    labels = np.array([each.mean for each in result.ranges])
    centred = labels - shares @ labels
    return (number - shares @ labels) * shares * centred / (shares @ centred**2)


_RANDOM_DRAWS = 32
_SCORED_TOKENS = 64
_FEW_EXAMPLES = 20

SteeringVectors = dict[str, NDArray[np.float32]]
"""What each method adds at strength 1, or sets, over the whole of each site that it touches."""


@dataclass(frozen=True)
class Steerable:
    """A result, with what it takes to move its dimensions."""

    result: Result
    basis: SteeringBasis
    aim: Aim
    encoder: Transformer
    sites: Sequence[Site]

    @property
    def layout(self) -> Layout:
        return Layout({site: self.result.widths[site.layer] for site in self.sites}, self.encoder.namer)

    def selected(self, progress: Progress) -> Edit:
        dimensions, stored = self.result.dimensions, self.basis.means
        return self.aim.edit(
            dimensions, np.array(stored) if stored else self.means(self.sites, dimensions, progress)
        )

    def means(self, sites: Sequence[Site], dimensions: list[int] | None, progress: Progress) -> Floats:
        """Each value's mean over the kept examples: (values, dimensions)."""
        spans, own = spans_of(self.basis.examples)
        features, chosen = features_at(
            self.encoder,
            sites,
            lambda narrowed: cached_vectors(self.encoder, spans, narrowed, progress),
            lambda layout: np.array(dimensions or range(layout.width)),
            progress,
        )
        rows, values = (
            features.vectors.row_of_span[own],
            np.array([each.value for each in self.basis.examples]),
        )
        points, values = features.read(rows[rows != NO_VECTOR], chosen), values[rows != NO_VECTOR]
        return np.array(
            [points[values == value].mean(0, dtype=float) for value in range(len(self.basis.counts))]
        )

    def editor(self, runner: Runner) -> Editor:
        if (
            runner.depth < self.result.layer
            or (editor := Editor(runner, self.sites)).widths != self.layout.widths
        ):
            raise DimprobeError(
                f"This model has another shape than {self.result.model}. Give the one that was probed.",
                field="model",
            )
        return editor


def steering(
    steerable: Steerable, strength: float, twin: Runner, own: Runner
) -> AbstractContextManager[None]:
    """A block within which the caller's `own` model is steered. Its widths are measured on `twin`, a copy of it."""
    return steered(
        own, steerable.editor(twin).hooks(replace(steerable.selected(no_progress), strength=strength))
    )


@dataclass(frozen=True)
class Sweep:
    """A request to steer, resolved."""

    steerable: Steerable
    tokenizer: SpanTokenizer
    """The tokenizer for the prompts and the held-out texts."""
    prompts: list[Text]
    held_out: list[Text]
    dense_site: Site
    judge: Judge | None
    notes: list[str]


@dataclass(frozen=True)
class _Edits:
    """Each method's edit at strength 1."""

    selected: Edit
    random: Callable[[list[int]], Edit]
    dense: Edit
    residual_means: Floats


def run_sweep(sweep: Sweep, settings: SteerSettings, progress: Progress) -> SteerOutcome:
    steerable, judge = sweep.steerable, sweep.judge
    prompts, held_out = _tokenised_prompts(sweep, settings.max_new_tokens), _scored_texts(sweep)
    # The means come first, since loading the model with its head replaces the copy that computes them.
    selected, means = steerable.selected(progress), steerable.means([sweep.dense_site], None, progress)
    random = _random(steerable, selected, settings.seed, progress)
    edits = _Edits(selected, random, steerable.aim.edit(None, means), means)
    results, loss = _results(sweep, edits, prompts, held_out, settings, progress)
    outcome = SteerOutcome(
        settings=settings,
        dataset=steerable.result.dataset,
        attribute=steerable.result.attribute,
        model=steerable.encoder.name,
        model_revision=steerable.encoder.revision,
        software=Software.here(resolve_device(steerable.encoder.device).type),
        dimension_names=steerable.result.dimension_names,
        shift=None if steerable.aim.erases else selected.values.tolist(),
        dense_layer=sweep.dense_site.layer,
        judge_label=judge.label if judge else None,
        judge_revision=judge.revision if judge else None,
        prompts=list(map(str, sweep.prompts)),
        loss=loss,
        loss_tokens=sum(len(places) for _, places in held_out),
        results=_judged(results, judge, settings.samples, progress) if judge else results,
        notes=[*sweep.notes, *_doubts(steerable)],
    )
    return outcome.with_vectors(_vectors(steerable, selected, edits.dense, sweep.dense_site))


def _results(
    sweep: Sweep,
    edits: _Edits,
    prompts: list[list[int]],
    held_out: list[Scored],
    settings: SteerSettings,
    progress: Progress,
) -> tuple[list[SteerResult], float]:
    """The result of every method at every strength, and the unsteered loss."""
    model, samples = (
        replace(sweep.steerable.encoder.generator(progress), tokenizer=sweep.tokenizer),
        settings.samples,
    )
    editor, residual = sweep.steerable.editor(model.runner), Editor(model.runner, [sweep.dense_site])
    temperature = float(samples > 1) if settings.temperature is None else settings.temperature
    writer = Writer(model, settings.max_new_tokens, temperature, settings.batch_size, settings.seed)

    def hooks(method: SteerMethod, strength: float, per_prompt: int, rows: list[int]) -> Hooks:
        if method == "none":
            return {}
        if method == "dense":
            whole = residual.hooks(replace(edits.dense, strength=strength))
            return _along_differences(whole, edits.residual_means) if sweep.steerable.aim.erases else whole
        edit = edits.random([row // per_prompt for row in rows]) if method == "random" else edits.selected
        return editor.hooks(replace(edit, strength=strength * edit.strength))

    methods: tuple[SteerMethod, ...] = ("selected", "random", "dense")
    points: list[tuple[SteerMethod, float]] = [("none", 0.0), *product(methods, settings.sweep)]
    inputs = [prompt for prompt in prompts for _ in range(samples)]
    tokens, unsteered = (
        np.array([len(places) for _, places in held_out], float),
        writer.losses(held_out, lambda _: {}),
    )
    results = []
    for (method, strength), part in zip(points, in_parts(progress, "generating", len(points)), strict=True):
        losses = (
            unsteered if method == "none" else writer.losses(held_out, partial(hooks, method, strength, 1))
        )
        if not np.isfinite(losses).all():
            raise DimprobeError(
                f"At strength {strength:g} the model overflows. Use a lower one.", field="strengths"
            )
        results.append(
            SteerResult(
                method=method,
                strength=strength,
                loss_change=(losses - unsteered).sum() / tokens.sum(),
                loss_interval=ratio_interval(losses - unsteered, tokens),
                generations=writer.generate(inputs, partial(hooks, method, strength, samples), part),
            )
        )
    return results, unsteered.sum() / tokens.sum()


def _along_differences(hooks: Hooks, means: Floats) -> Hooks:
    """Restrict the hooks' change to the directions in which the values' means differ. That is dense erasure."""
    directions = torch.tensor(np.linalg.svd(means[1:] - means[0], full_matrices=False).Vh)

    def projected(hook: Callable[[Tensor], Tensor], state: Tensor) -> Tensor:
        own = directions.to(state.device, torch.float32)
        return state + ((hook(state) - state).float() @ own.T @ own).to(state)

    return {site: partial(projected, hook) for site, hook in hooks.items()}


def _random(
    steerable: Steerable, selected: Edit, seed: int, progress: Progress
) -> Callable[[list[int]], Edit]:
    """The random control: a function from a batch's prompt numbers to its edit.

    Prompts get different random dimensions, since a single unlucky draw could pass for an effect.
    """
    generator, layout, dimensions = np.random.default_rng(seed), steerable.layout, steerable.result.dimensions
    draws = np.zeros((_RANDOM_DRAWS, len(dimensions)), np.int64)
    for site, start in layout.starts.items():
        everywhere = np.arange(start, start + layout.widths[site])
        own, others = np.isin(dimensions, everywhere), np.setdiff1d(everywhere, dimensions)
        for draw in draws:
            draw[own] = generator.choice(
                others if len(others) >= own.sum() else everywhere, own.sum(), replace=False
            )
    drawn, places = np.unique(draws, return_inverse=True)
    spread = partial(
        torch.zeros(_RANDOM_DRAWS, len(drawn)).scatter, 1, torch.tensor(places).view(draws.shape)
    )
    if steerable.aim.erases:
        edit = steerable.aim.edit(drawn.tolist(), steerable.means(steerable.sites, drawn.tolist(), progress))
        strengths = spread(1.0)
    else:
        edit, strengths = (
            Edit("add", drawn.tolist(), torch.tensor(1.0)),
            spread(selected.values.expand(draws.shape)),
        )
    return lambda prompts: replace(edit, strength=strengths[torch.tensor(prompts) % _RANDOM_DRAWS, None])


def _tokenised_prompts(sweep: Sweep, new_tokens: int) -> list[list[int]]:
    prompts, positions = list(map(sweep.tokenizer.prompt, sweep.prompts)), sweep.tokenizer.positions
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


def _scored_texts(sweep: Sweep) -> list[Scored]:
    """The start of each held-out text.

    Scoring skips the second sub-token, which the unsteered first position predicts.
    """
    texts, positions = [], sweep.tokenizer.positions or np.inf
    for tokens, own in map(
        sweep.tokenizer.said, islice((text for text in sweep.held_out if str(text).strip()), HELD_OUT_TEXTS)
    ):
        if places := [at for at in own if 2 <= at < positions][:_SCORED_TOKENS]:
            texts.append((tokens[: places[-1] + 1], places))
    if not texts:
        raise DimprobeError(
            "The held-out texts are too short to measure a loss on. Give some sentences with --loss-text.",
            field="loss_text",
        )
    return texts


def _judged(results: list[SteerResult], judge: Judge, samples: int, progress: Progress) -> list[SteerResult]:
    found = judge.verdicts([text for result in results for text in result.generations], progress)
    return [
        result.model_copy(
            update={
                "judged": chances.round(4).tolist(),
                "judged_share": float(verdicts.mean()),
                "judged_interval": share_interval(verdicts.reshape(-1, samples)),
            }
        )
        for result, chances, verdicts in zip(
            results, *(np.split(each, len(results)) for each in found), strict=True
        )
    ]


def _doubts(steerable: Steerable) -> Iterator[str]:
    if (fewest := np.bincount([each.value for each in steerable.basis.examples]).min()) < _FEW_EXAMPLES:
        yield f"The dense means rest on as few as {fewest} examples of a value, so that control may be too weak."


def _vectors(steerable: Steerable, selected: Edit, dense: Edit, dense_site: Site) -> SteeringVectors:
    layout, vectors = steerable.layout, {f"dense/L{dense_site.layer}.residual": dense.values.numpy()}
    whole = np.zeros(layout.width, np.float32)
    whole[steerable.result.dimensions] = selected.values.numpy()
    for site, indices in layout.by_site(steerable.result.dimensions).items():
        if indices:
            name = f"selected/L{site.layer}.{'sae' if site.sae else site.component}"
            vectors[name] = whole[layout.starts[site] :][: layout.widths[site]]
    return {} if steerable.aim.erases else vectors
