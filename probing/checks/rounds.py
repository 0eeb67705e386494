"""Which examples are scored: the test split, or with folds every one, each by a probe selected without it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from probing.data.dataset import Dataset, LabelledSpans, Task, pooled_spans
from probing.encoders.reader import Features
from probing.errors import DimprobeError
from probing.probe.examples import Fitted, Splits
from probing.probe.folds import grouped_folds
from probing.probe.selection import select
from probing.progress import Progress, in_parts
from probing.schema.curves import Intervals
from probing.schema.probe_request import ProbeOptions
from probing.stats.scores import Scores

# Of the groups outside a fold, one in this many is its dev split.
_DEV_ONE_IN = 8


@dataclass(frozen=True)
class Rounds:
    task: Task
    folds: Sequence[Task] = ()
    memo: dict[str, Any] = field(default_factory=dict)
    """A cache for what depends on no vectors, such as the text baseline, and so serves every search."""

    @classmethod
    def in_folds(cls, task: Task, count: int, group_of_span: NDArray[np.int64]) -> Self:
        """Train, dev and test are pooled, and dealt in whole groups and in proportion to the strata."""
        examples = pooled_spans(task.parts)
        groups = group_of_span[examples.spans]
        fold_of, folds = grouped_folds(examples.labels, groups, count), []
        for fold in range(count):
            rest = fold_of != fold
            if not rest.any() or rest.all():
                raise DimprobeError(
                    f"{task.attribute} has too few examples or groups for {count} folds. Ask for fewer.",
                    field="folds",
                )
            dealt = grouped_folds(examples.labels[rest], groups[rest], _DEV_ONE_IN)
            in_dev = dealt == min(_DEV_ONE_IN // 2, dealt.max())  # A few speakers fill only the first parts.
            learnt = examples.take(rest)
            folds.append(task.with_parts(learnt.take(~in_dev), learnt.take(in_dev), examples.take(~rest)))
        return cls(task, folds)

    @property
    def tasks(self) -> Sequence[Task]:
        """The tasks whose test splits are scored: the folds, or else the task itself."""
        return self.folds or [self.task]

    @cached_property
    def scored(self) -> LabelledSpans:
        return pooled_spans([task.test for task in self.tasks])

    def pooled(self, scores: Sequence[Scores], steps: int) -> Scores:
        """Join the scores of each of `tasks`, in the order of `scored`."""
        order = np.concatenate([task.test.spans for task in self.tasks]).argsort()
        return scores[0].concatenated(scores, steps, order)

    def select(
        self, features: Features, options: ProbeOptions, progress: Progress
    ) -> tuple[Fitted, list[float]]:
        """Select on train and dev, and score `scored`. Also returns how often the folds chose each dimension again."""
        parts = in_parts(progress, "probing", 1 + len(self.folds))
        fitted = select(features.splits(self.task), options, next(parts))
        if not self.folds:
            return fitted, []
        scores, chosen_again = [], []
        for number, fold in enumerate(self.folds, 1):
            try:
                again = select(features.splits(fold), options, next(parts))
            except DimprobeError as error:
                raise DimprobeError(
                    f"In fold {number} of {len(self.folds)}: {error} Or ask for fewer folds, or 0.",
                    field="folds",
                ) from None
            scores.append(again.scores)
            chosen_again.append(np.isin(fitted.dimensions, again.dimensions))
        pooled = self.pooled(scores, len(fitted.dimensions))
        return replace(fitted, scores=pooled, curves=pooled.curves()), np.mean(chosen_again, axis=0).tolist()


@dataclass(frozen=True)
class Probed:
    """All that is in memory about one attribute in one search, for the checks that follow."""

    dataset: Dataset
    rounds: Rounds
    features: Features
    options: ProbeOptions
    fitted: Fitted
    resamples: int
    seed: int

    @property
    def splits(self) -> Splits:
        return self.fitted.splits

    @property
    def task(self) -> Task:
        return self.rounds.task

    @property
    def groups(self) -> NDArray[np.int64]:
        """The group of each example that is scored."""
        return self.dataset.group_of(self.rounds.scored.spans)

    def intervals(self, scores: Scores, *, on_test: bool = False) -> Intervals | None:
        """Intervals for any probe's scores on those examples, or on the test split. All get the same resamples."""
        groups = self.dataset.group_of(self.task.test.spans) if on_test else self.groups
        return scores.intervals(groups, self.resamples, self.seed)
