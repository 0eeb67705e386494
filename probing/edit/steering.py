"""Steering: each method edits the model while it writes, at strengths that cost the same in loss."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from probing.data.inputs import Conversation, Text, as_conversation
from probing.edit.basis import HELD_OUT_TEXTS, Sample
from probing.edit.directions import Aim, Directions
from probing.edit.edits import Edit, Editor
from probing.edit.generation import Writer, steered, tokenised_prompts
from probing.edit.judge import Judge
from probing.edit.loss import Passage, losses
from probing.encoders.encoder import Layout, Site
from probing.encoders.hf.borrowed import runners_of
from probing.encoders.hf.hooks import Hooks
from probing.encoders.hf.models import LanguageModel
from probing.encoders.hf.runner import Runner
from probing.encoders.hf.subtokens import SpanTokenizer
from probing.encoders.hf.transformer import Transformer
from probing.errors import DimprobeError
from probing.outcomes.steer import SteerOutcome
from probing.progress import Progress
from probing.schema.edits import (
    COSTS,
    EffectEdit,
    SteeringBasis,
    SteerMethod,
    SteerResult,
    SteerSettings,
    merit,
)
from probing.schema.results import Result, Software
from probing.stats.intervals import Floats, ratio_interval, share_interval

_SCORED_TOKENS = 64
_FEW_EXAMPLES = 20
# With a judge, the dense direction is tried at this many of the layers that its gradient favours.
_DENSE_LAYERS_TRIED = 3
# The search for a strength stops once the loss is within this share of the cost, or after this many tries.
_NEAR, _MOST_TRIES = 0.06, 8
SteeringVectors = dict[str, NDArray[np.float32]]
"""What each method adds at strength 1, over the whole of each site that it touches."""
Steerer = Callable[[float, list[int]], Hooks]
"""A method's hooks, from a strength and the numbers of a batch's prompts."""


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
        return Layout.at(self.sites, self.result.widths, self.encoder.namer)

    @property
    def selected(self) -> Edit:
        return self.aim.edit(self.result.dimensions, np.array(self.basis.means), self.sites[0])


def editor_for(runner: Runner, widths: Mapping[Site, int], probed: str) -> Editor:
    """An editor of these sites, which must have the widths that they had in the `probed` model."""
    is_too_shallow = runner.depth < max(site.layer for site in widths)
    if is_too_shallow or (editor := Editor(runner, list(widths))).widths != widths:
        raise DimprobeError(
            f"This model has another shape than {probed}. Give the one that was probed.", field="model"
        )
    return editor


def steering(
    model: object, widths: Mapping[Site, int], probed: str, edit: Edit
) -> AbstractContextManager[None]:
    """A block within which a caller's own model is steered."""
    twin, own = runners_of(model)
    return steered(own, editor_for(twin, widths, probed).hooks(edit))


@dataclass(frozen=True)
class Sweep:
    """A request to steer, resolved."""

    steerable: Steerable
    sample: Sample
    tokenizer: SpanTokenizer
    """The tokenizer for the prompts and the held-out texts."""
    prompts: list[Text]
    held_out: list[Text]
    residuals: list[Site]
    """The layers at which the dense direction may be added."""
    judge: Judge | None
    notes: list[str]


class _Bench:
    """The model, the prompts and the held-out texts, on which every method is tried alike."""

    def __init__(
        self, sweep: Sweep, model: LanguageModel, settings: SteerSettings, progress: Progress
    ) -> None:
        self._sweep, self._settings, self._progress, self._runner = sweep, settings, progress, model.runner
        temperature = settings.temperature
        if temperature is None:
            temperature = 1 if settings.samples > 1 else 0
        writing = replace(model, tokenizer=sweep.tokenizer)
        self._writer = Writer(
            writing, settings.max_new_tokens, temperature, settings.batch_size, settings.seed
        )
        self._prompts = tokenised_prompts(sweep.tokenizer, sweep.prompts, settings.max_new_tokens)
        self._passages = _held_out_passages(sweep)
        self.tokens = np.array([len(each.scored) for each in self._passages], float)
        self.unsteered = self._losses(self._passages, lambda _: {})

    def _losses(self, passages: list[Passage], hooks: Callable[[list[int]], Hooks]) -> Floats:
        """Each held-out text's summed loss."""

        def sparing_first(batch: list[Passage]) -> Hooks:
            return {
                site: partial(_after_first, hook)
                for site, hook in hooks([each.example for each in batch]).items()
            }

        self._progress("measuring the loss", 0, 1)
        return np.array([own.sum() for own in losses(self._runner, passages, sparing_first)])

    def _rises(self, steerer: Steerer, strength: float) -> Floats:
        return self._losses(self._passages, partial(steerer, strength)) - self.unsteered

    def results(
        self, method: SteerMethod, steerer: Steerer, points: slice = slice(None)
    ) -> list[SteerResult]:
        """A result at each strength that was asked for, or else at each cost."""
        if self._settings.sweep:
            found = [(strength, self._rises(steerer, strength)) for strength in self._settings.sweep[points]]
        else:
            tried: dict[float, Floats] = {}
            found = [self._at_cost(steerer, cost, tried) for cost in COSTS[points]]
        return [
            self._result(method, strength, rises, self._prompts, partial(steerer, strength))
            for strength, rises in found
        ]

    def _at_cost(self, steerer: Steerer, cost: float, tried: dict[float, Floats]) -> tuple[float, Floats]:
        """The strength at which the loss rises by `cost`, and each text's rise there. `tried` gathers the attempts."""

        def mean(strength: float) -> float:
            return float(np.nan_to_num(tried[strength].sum(), nan=np.inf) / self.tokens.sum())

        for _ in range(_MOST_TRIES):
            strength = _next_strength({each: mean(each) for each in tried}, cost)
            tried[strength] = self._rises(steerer, strength)
            if abs(mean(strength) / cost - 1) <= _NEAR:
                break
        nearest = min(tried, key=lambda each: abs(mean(each) - cost))
        return nearest, tried[nearest]

    def plain(self) -> SteerResult:
        return self._result("none", 0, np.zeros(len(self.tokens)), self._prompts, lambda _: {})

    def instructed(self, instruction: str) -> SteerResult:
        sweep, told = self._sweep, partial(_with_instruction, instruction)
        prompts = tokenised_prompts(
            sweep.tokenizer, list(map(told, sweep.prompts)), self._settings.max_new_tokens
        )
        rises = self._losses(_held_out_passages(sweep, told), lambda _: {}) - self.unsteered
        return self._result("instruction", 0, rises, prompts, lambda _: {})

    def _result(
        self,
        method: SteerMethod,
        strength: float,
        rises: Floats,
        prompts: list[list[int]],
        hooks: Callable[[list[int]], Hooks],
    ) -> SteerResult:
        if not np.isfinite(rises).all():
            raise DimprobeError(
                f"At strength {strength:g} the model overflows. Use a lower one.", field="strengths"
            )
        samples = self._settings.samples
        inputs = [prompt for prompt in prompts for _ in range(samples)]
        return SteerResult(
            method=method,
            strength=strength,
            loss_change=rises.sum() / self.tokens.sum(),
            loss_interval=ratio_interval(rises, self.tokens),
            generations=self._writer.generate(
                inputs, lambda rows: hooks([row // samples for row in rows]), self._progress
            ),
        )


def _after_first(hook: Callable[[Tensor], Tensor], state: Tensor) -> Tensor:
    return torch.cat([state[:, :1], hook(state)[:, 1:]], 1)


def _next_strength(tried: Mapping[float, float], cost: float) -> float:
    """The next guess, from the rise in loss at each strength so far. That grows about as a power of the strength."""
    below = max((each for each, rise in tried.items() if rise < cost), default=None)
    above = min((each for each, rise in tried.items() if rise >= cost and each > (below or 0)), default=None)
    if below and above:
        low, high = np.log(np.clip([tried[below], tried[above]], cost / 100, cost * 100))
        guess = below * (above / below) ** np.clip((np.log(cost) - low) / (high - low), 0.05, 0.95)
    elif known := below or above:
        guess = known * np.sqrt(cost / np.clip(tried[known], cost / 36, cost * 36))
    else:
        guess = 2
    return float(f"{guess:.3g}")


def _steerer(editor: Editor, edit: Callable[[list[int]], Edit]) -> Steerer:
    def hooks(strength: float, prompts: list[int]) -> Hooks:
        own = edit(prompts)
        return editor.hooks(replace(own, strength=strength * own.strength))

    return hooks


def _dense(runner: Runner, directions: Directions, site: Site) -> Steerer:
    means = directions.residual_means(site)
    edit = directions.aim.edit(None, means, site)
    whole = _steerer(Editor(runner, [site]), lambda _: edit)
    return (lambda *given: _along_differences(whole(*given), means)) if directions.aim.erases else whole


def _along_differences(hooks: Hooks, means: Floats) -> Hooks:
    """Restrict the hooks' change to the directions in which the values' means differ. That is dense erasure."""
    directions = torch.tensor(np.linalg.svd(means[1:] - means[0], full_matrices=False).Vh)

    def projected(hook: Callable[[Tensor], Tensor], state: Tensor) -> Tensor:
        own = directions.to(state.device, torch.float32)
        return state + ((hook(state) - state).float() @ own.T @ own).to(state)

    return {site: partial(projected, hook) for site, hook in hooks.items()}


def run_sweep(sweep: Sweep, settings: SteerSettings, progress: Progress) -> SteerOutcome:
    steerable, judge, result = sweep.steerable, sweep.judge, sweep.steerable.result
    layout, model = steerable.layout, steerable.encoder.language_model(progress)
    editor = editor_for(model.runner, layout.widths, result.model)
    bench = _Bench(sweep, model, settings, progress)
    directions = Directions.measure(
        model, steerable.aim, layout, sweep.residuals, sweep.sample, result.pooling or "mean", progress
    )
    effect = directions.by_effect(len(result.dimensions))
    edits: dict[SteerMethod, Callable[[list[int]], Edit]] = {
        "effect": lambda _: effect,
        "selected": lambda _: steerable.selected,
        "random": directions.at_random(effect, settings.seed),
    }
    results = [bench.plain()]
    for method, edit_for in edits.items():
        if method == "effect" or method in settings.controls:
            results += bench.results(method, _steerer(editor, edit_for))
    dense_site = None
    if "dense" in settings.controls:
        dense_site, dense = _best_dense(
            sweep, bench, model.runner, directions, results[0], settings, progress
        )
        results += dense
    if settings.instruction:
        results.append(bench.instructed(settings.instruction))

    outcome = SteerOutcome(
        settings=settings,
        dataset=result.dataset,
        attribute=result.attribute,
        model=result.model_name,
        model_revision=steerable.encoder.revision,
        software=Software.here(model.runner.device.type),
        dimension_names=result.dimension_names,
        shift=None if steerable.aim.erases else steerable.selected.values.tolist(),
        effect=EffectEdit(
            site=result.site,
            sae=result.sae and result.sae.name,
            layer_widths=result.widths,
            dimensions=list(effect.dimensions or ()),
            dimension_names=layout.names(effect.dimensions),
            values=effect.values.tolist(),
        ),
        dense_layer=dense_site and dense_site.layer,
        judge_label=judge.label if judge else None,
        judge_revision=judge.revision if judge else None,
        prompts=list(map(str, sweep.prompts)),
        loss=bench.unsteered.sum() / bench.tokens.sum(),
        loss_tokens=int(bench.tokens.sum()),
        results=_judged(results, judge, settings.samples, progress) if judge else results,
        notes=[*sweep.notes, *_doubts(directions)],
    )
    vectors = _vectors("effect", effect, layout) | _vectors("selected", steerable.selected, layout)
    if dense_site:
        means = directions.residual_means(dense_site)
        edit = steerable.aim.edit(None, means, dense_site)
        vectors[f"dense/L{dense_site.layer}.residual"] = edit.values.numpy()
    return outcome.with_vectors({} if steerable.aim.erases else vectors)


def _best_dense(
    sweep: Sweep,
    bench: _Bench,
    runner: Runner,
    directions: Directions,
    plain: SteerResult,
    settings: SteerSettings,
    progress: Progress,
) -> tuple[Site, list[SteerResult]]:
    """The layer whose dense direction moves the judged share furthest at the last point, and its results."""
    best, *rivals = directions.promising_residuals()[:_DENSE_LAYERS_TRIED]
    if not (sweep.judge and rivals):
        return best, bench.results("dense", _dense(runner, directions, best))
    sites = [best, *rivals]
    lasts = [bench.results("dense", _dense(runner, directions, site), slice(-1, None))[0] for site in sites]
    unsteered, *judged = _judged([plain, *lasts], sweep.judge, settings.samples, progress)
    winner = max(range(len(sites)), key=lambda at: merit(judged[at], unsteered, settings))
    return sites[winner], [
        *bench.results("dense", _dense(runner, directions, sites[winner]), slice(-1)),
        lasts[winner],
    ]


def _with_instruction(instruction: str, text: Text) -> Conversation:
    """The instruction goes before the user's first words."""
    conversation = as_conversation(text)
    messages = list(conversation.messages)
    first = next((at for at, message in enumerate(messages) if message.role == "user"), 0)
    messages[first] = messages[first]._replace(content=f"{instruction}\n\n{messages[first].content}")
    return replace(conversation, messages=tuple(messages))


def _held_out_passages(sweep: Sweep, told: Callable[[Text], Text] | None = None) -> list[Passage]:
    """The start of each held-out text. If it is `told` something first, only its own sub-tokens are scored.

    The second sub-token is not scored, since the first position predicts it and is not steered.
    """
    passages: list[Passage] = []
    positions = sweep.tokenizer.positions or np.inf
    for text in islice((text for text in sweep.held_out if str(text).strip()), HELD_OUT_TEXTS):
        tokens, own = sweep.tokenizer.said(text)
        kept = [place for place, at in enumerate(own) if 2 <= at < positions][:_SCORED_TOKENS]
        if told and kept:
            tokens, longer = sweep.tokenizer.said(told(text))
            own = longer[-len(own) :]
        if places := [own[place] for place in kept]:
            scored = [at - 1 for at in places]
            passages.append(
                Passage(len(passages), tokens[: places[-1]], [], [], scored, [tokens[at] for at in places])
            )
    if not passages:
        raise DimprobeError(
            "The held-out texts are too short to measure a loss on. Give some sentences with --loss-text.",
            field="loss_text",
        )
    return passages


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


def _doubts(directions: Directions) -> Iterator[str]:
    if (fewest := np.bincount(directions.labels).min()) < _FEW_EXAMPLES:
        yield f"The directions rest on as few as {fewest} examples of a value, so they may be weak."


def _vectors(method: str, edit: Edit, layout: Layout) -> SteeringVectors:
    whole = np.zeros(layout.width, np.float32)
    whole[edit.dimensions] = edit.values.numpy()
    return {
        f"{method}/L{site.layer}.{'sae' if site.sae else site.component}": whole[layout.columns(site)]
        for site, indices in layout.by_site(edit.dimensions or ()).items()
        if indices
    }
