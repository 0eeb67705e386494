"""Which dimensions a model relies on for each value of a label.

One backward pass estimates what ablating each would cost, as in attribution patching (Nanda, 2023): setting dimension j
to m changes the loss by about Σ_t (m − a_tj) · ∂loss/∂a_tj. The leading ones are then really ablated, on other texts.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray

from probing.data.dataset import LabelledSpans, Task, pooled_spans
from probing.data.inputs import Inputs
from probing.data.media import Media
from probing.edit.edits import Edit, Editor, Units
from probing.edit.loss import (
    Moments,
    Passage,
    balanced,
    classified,
    gradients_of,
    losses,
    marked,
    passages_of,
)
from probing.encoders.hf.hooks import Hooks
from probing.encoders.hf.models import LanguageModel
from probing.encoders.hf.runner import Runner
from probing.errors import DimprobeError, dataset_error
from probing.progress import Progress, in_parts
from probing.schema.ablation import AblatedRanking, AblateSettings, AblationRanking, AblationResult, HurtToken
from probing.schema.fields import Interval
from probing.stats.intervals import Floats, ratio_interval, sentence_totals
from probing.stats.ranks import column_aurocs

RANKED_EXAMPLES, _RANKED_FILES = 600, 200
# Unless a number is asked for, each side is measured on examples with this many sub-tokens that are scored.
_TESTED_TOKENS, _FEWEST_TESTED, _MOST_TESTED = 1500, 24, 96
_HURT_TOKENS, _TOKENS_BEFORE = 10, 8
_CLOUD_SAMPLE, _CLOUD_EXTREMES = 1500, 150


@dataclass(frozen=True)
class Ablation:
    """A request, resolved."""

    runner: Runner
    model: LanguageModel | None
    """None for a classifier."""
    classes: Mapping[int, int]
    """For a classifier, each example's class."""
    editor: Editor
    units: Units
    spans: Inputs
    request: AblateSettings
    given: list[int]

    def passages(self, examples: Iterable[int]) -> list[Passage]:
        if self.model:
            return passages_of(self.model, self.spans.as_texts(), examples, self.request.pooling)
        classes = {example: self.classes[example] for example in examples}
        return classified(self.runner, cast(Media, self.spans), classes, self.request.pooling)


@dataclass(frozen=True)
class Attribution:
    """What the backward pass found of one attribute."""

    moments: Moments
    pooled: NDArray[np.float32]  # (examples, dimensions)
    labels: NDArray[np.int64]  # (examples,)

    @classmethod
    def of(cls, ablation: Ablation, task: Task, progress: Progress) -> Self:
        labels = balanced(
            pooled_spans([task.train, task.dev]),
            RANKED_EXAMPLES if ablation.model else _RANKED_FILES,
            ablation.request.seed,
        )
        passages = ablation.passages(labels)
        for label in set(range(len(task.values))) - {labels[each.example] for each in passages}:
            raise _nothing_to_score(task.values[label])
        width = len(ablation.units.owners)
        moments, pooled = Moments(len(task.values), width), np.empty((len(passages), width), np.float32)
        order: list[int] = []
        for found in gradients_of(ablation.runner, ablation.editor, passages, progress):
            moments.add(found, labels)
            pooled[len(order) : len(order) + len(found.passages)] = found.pooled.numpy()
            order += [labels[each.example] for each in found.passages]
        return cls(moments, pooled, np.array(order))


def _nothing_to_score(value: str) -> DimprobeError:
    return dataset_error(
        f"No example of {value} has a sub-token to score: a text needs two, and a word one after it. Give longer texts."
    )


def ablate_value(
    ablation: Ablation,
    task: Task,
    attribution: Attribution,
    value: int,
    probed: list[int],
    progress: Progress,
) -> AblationResult:
    """Rank the units for one value, and ablate each ranking. `probed` are a probe's dimensions, if there is one."""
    request, units, moments = ablation.request, ablation.units, attribution.moments
    own = np.arange(len(task.values)) == value
    has_others = not own.all()
    level = _level(moments, request.to, own)
    estimates = units.totals(moments.rise(level, own))
    # Some neurons serve every value, so what ablating one would cost the others counts against it.
    shared = units.totals(moments.rise(level, ~own)).clip(min=0) if has_others else 0
    by_effect = np.argsort(shared - estimates, kind="stable")
    # A feature that never fires would be no control.
    varying = np.flatnonzero(units.totals(np.ptp(attribution.pooled, axis=0)))
    count = len(ablation.given) or request.k
    orders: dict[AblationRanking, list[int]] = {
        "given": ablation.given,
        "effect": by_effect[:count].tolist() if has_others else [],
        "probe": units.holding(probed)[:count],
        "random": np.random.default_rng(request.seed).permutation(varying)[:count].tolist(),
    }
    orders = {name: order for name, order in orders.items() if order}
    aurocs = _aurocs(attribution, value, units) if has_others else None

    sides = [
        _held_out(ablation, task.test.take(side))
        for side in (task.test.labels == value, task.test.labels != value)
    ]
    if not sides[0]:
        raise _nothing_to_score(task.values[value])
    test = _Test(ablation, sides, level)
    parts = in_parts(progress, "ablating", len(orders))
    changes = {name: test.changes(order, next(parts)) for name, order in orders.items()}

    def ranking(order: list[int], steps: list[list[Floats]]) -> AblatedRanking:
        (loss, intervals), (other_loss, other_intervals) = (test.curve(steps, side) for side in (0, 1))
        return AblatedRanking(
            dimension_names=units.layout.names(order),
            loss_change=loss,
            loss_intervals=intervals,
            other_loss_change=other_loss or None,
            other_loss_intervals=other_intervals,
            estimates=estimates[order].tolist(),
            ranks=(by_effect.argsort()[order] + 1).tolist(),
            aurocs=None if aurocs is None else aurocs[order].tolist(),
        )

    return AblationResult(
        attribute=task.attribute,
        value=task.values[value],
        examples=len(sides[0]),
        other_examples=len(sides[1]),
        loss=np.concatenate(test.unchanged[: len(sides[0])]).mean(),
        rankings={name: ranking(order, changes[name]) for name, order in orders.items()},
        hurt=_hurt(ablation.model, sides[0], next(iter(changes.values()))[-1]) if ablation.model else [],
        cloud=[] if aurocs is None else _cloud(aurocs, estimates),
    )


def _level(moments: Moments, to: str, own: NDArray[np.bool_]) -> Floats:
    """What each dimension is set to, for the value that `own` marks."""
    if to == "others" and not own.all():
        return moments.level(~own)
    mean = moments.level(np.ones_like(own))
    return np.zeros_like(mean) if to == "zero" else mean


def _aurocs(attribution: Attribution, value: int, units: Units) -> Floats:
    """Each unit's AUROC for this value. A head has that of its most telling dimension."""
    by_dimension = column_aurocs(attribution.pooled, attribution.labels == value)
    most_telling = np.lexsort((abs(by_dimension - 0.5), units.owners))
    return by_dimension[most_telling[np.bincount(units.owners).cumsum() - 1]]


def _held_out(ablation: Ablation, part: LabelledSpans) -> list[Passage]:
    request = ablation.request
    examples = np.random.default_rng(request.seed).permutation(part.spans)[: request.examples or _MOST_TESTED]
    passages = ablation.passages(examples.tolist())
    if request.examples:
        return passages
    tokens = np.cumsum([each.positions or len(each.scored) for each in passages])
    return passages[: max(int(tokens.searchsorted(_TESTED_TOKENS)) + 1, _FEWEST_TESTED)]


class _Test:
    """Held-out passages of a value and of the others, on which dimensions are set to their `level`."""

    def __init__(self, ablation: Ablation, sides: list[list[Passage]], level: Floats) -> None:
        self._ablation, self._level = ablation, torch.tensor(level, dtype=torch.float32)
        self._passages = [*sides[0], *sides[1]]
        self._sides = slice(len(sides[0])), slice(len(sides[0]), None)
        self.unchanged = losses(ablation.runner, self._passages, lambda _: {})

    def changes(self, order: list[int], progress: Progress) -> list[list[Floats]]:
        """For each prefix of these units, how each passage's loss changes at each sub-token."""
        steps = []
        for done in range(len(order)):
            progress("ablating", done, len(order))
            hooks = partial(self._hooks, self._ablation.units.dimensions(order[: done + 1]))
            ablated = losses(self._ablation.runner, self._passages, hooks)
            steps.append(list(map(np.subtract, ablated, self.unchanged)))
        return steps

    def _hooks(self, dimensions: list[int], batch: list[Passage]) -> Hooks:
        changed = marked(batch, "changed")

        def where(state: torch.Tensor) -> Any:
            """A convolutional network's lower grids are finer, and are changed whole."""
            return changed if state.shape[:2] == changed.shape else ...

        return self._ablation.editor.hooks(Edit("set", dimensions, self._level[dimensions], where=where))

    def curve(self, steps: list[list[Floats]], side: int) -> tuple[list[float], list[Interval] | None]:
        """One side's mean change at each step, with intervals that take each text as one observation."""
        if not (passages := self._passages[self._sides[side]]):
            return [], None
        texts = self._ablation.spans.input_of(np.array([each.example for each in passages]))
        rows = [
            [len(each.scored) for each in passages],
            *([own.sum() for own in step[self._sides[side]]] for step in steps),
        ]
        sizes, *sums = sentence_totals(np.array(rows), texts).T
        intervals = list(filter(None, (ratio_interval(own, sizes) for own in sums)))
        return [float(own.sum() / sizes.sum()) for own in sums], intervals or None


def _hurt(model: LanguageModel, passages: list[Passage], changes: list[Floats]) -> list[HurtToken]:
    """The sub-tokens whose loss rose most, at most one from each passage."""
    found, shift = [], int(model.kind == "causal")
    for passage, own in zip(passages, changes, strict=False):
        worst, decode = int(own.argmax()), partial(model.tokenizer.decode, special_tokens=False)
        before = passage.tokens[: passage.scored[worst] + shift][-_TOKENS_BEFORE:]
        found.append(
            HurtToken(before=decode(before), token=decode([passage.targets[worst]]), loss_change=own[worst])
        )
    return sorted(found, key=lambda each: -each.loss_change)[:_HURT_TOKENS]


def _cloud(aurocs: Floats, estimates: Floats) -> list[tuple[float, float]]:
    extremes = (np.argsort(-abs(each))[:_CLOUD_EXTREMES] for each in (aurocs - 0.5, estimates))
    shown = np.unique(
        np.concatenate([np.random.default_rng(0).permutation(len(aurocs))[:_CLOUD_SAMPLE], *extremes])
    )
    return [(round(aurocs[each], 3), float(f"{estimates[each]:.3g}")) for each in shown]
