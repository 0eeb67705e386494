"""Does the model use the selected dimensions? Change them in one word, and run the rest of the model.

    erase:  h[D] ← μ[D]                      μ: the mean over train
    shift:  h[D] ← h[D] + μ_w[D] − μ_v[D]    v: the word's value; w: another

D is the selected dimensions, or as many random ones, drawn anew for each word.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from probing.data.dataset import Dataset, Task
from probing.encoders.encoder import Encoder, Site
from probing.encoders.hf.network import LanguageModel
from probing.interventions.targets import Target, Targets
from probing.probe.examples import Examples, Splits
from probing.progress import Progress, no_progress
from probing.schema.results import Effect, Intervention

_CONDITIONS: list[tuple[Literal["erase", "shift"], Literal["selected", "random"]]] = [
    ("erase", "selected"),
    ("erase", "random"),
    ("shift", "selected"),
    ("shift", "random"),
]
_BLOCK_EXAMPLES = 4096


def intervene(
    encoder: Encoder,
    site: Site,
    dataset: Dataset,
    task: Task,
    splits: Splits,
    dimensions: list[int],
    words: int,
    seed: int,
    progress: Progress = no_progress,
) -> Intervention:
    """The effects on a seeded sample of this many usable test words, or on all there are."""
    model = encoder.language_model()(progress)
    masked = model.kind == "masked"
    targets = Targets(dataset, task, model.tokenizer, masked=masked)
    means = _Means.of(splits.train, len(splits.values))
    random = np.random.default_rng(seed)

    skipped: Counter[str] = Counter()
    usable = []
    for example in random.permutation(len(task.test.spans)).tolist():
        if isinstance(target := targets.of(example), str):
            skipped[target] += 1
        else:
            usable.append(target)

    outcomes: list[NDArray[np.float64]] = []
    for target in usable:
        progress("intervening", len(outcomes), min(words, len(usable)))
        if len(outcomes) == words:
            break
        others = set(target.rivals.values()) or set(range(len(splits.values))) - {target.value}
        chance = random.choice(splits.train.width, len(dimensions), replace=False).tolist()
        edit = _Edit(
            target,
            means,
            int(random.choice(sorted(others))),
            dimensions,
            chance,
            encoder.recorded()["pooling"],
        )
        outcome = (_new_predictions if masked else _loss_changes)(model, site, target, edit)
        if outcome is None:
            skipped["the unchanged model predicts another word"] += 1
        else:
            outcomes.append(outcome)
    effects = _effects(np.array(outcomes), masked) if outcomes else []
    return Intervention(model_kind=model.kind, words=len(outcomes), skipped=dict(skipped), effects=effects)


@dataclass(frozen=True)
class _Means:
    overall: Tensor  # (width,)
    by_value: Tensor  # (values, width)

    @classmethod
    def of(cls, train: Examples, values: int) -> "_Means":
        sums = np.zeros((values, train.width))
        for start in range(0, len(train), _BLOCK_EXAMPLES):
            block = train.take(slice(start, start + _BLOCK_EXAMPLES))
            sums += np.eye(values)[block.labels].T @ block.vectors[block.rows]
        by_value = sums / np.bincount(train.labels, minlength=values)[:, None]
        return cls(torch.tensor(sums.sum(axis=0) / len(train)).float(), torch.tensor(by_value).float())


@dataclass(frozen=True)
class _Edit:
    """Turns a layer's state into the unchanged state followed by one copy for each condition."""

    target: Target
    means: _Means
    other_value: int
    selected: list[int]
    random: list[int]
    pooling: str

    def __call__(self, state: Tensor) -> Tensor:
        copies = state.expand(1 + len(_CONDITIONS), -1, -1).clone()
        # The sub-tokens that the probe saw.
        start = self.target.stop - 1 if self.pooling == "last" else self.target.start
        stop = self.target.start + 1 if self.pooling == "first" else self.target.stop
        shift = self.means.by_value[self.other_value] - self.means.by_value[self.target.value]
        for word, (change, which) in zip(copies[1:, start:stop], _CONDITIONS, strict=True):
            chosen = self.selected if which == "selected" else self.random
            if change == "erase":
                word[:, chosen] = self.means.overall[chosen].to(word)
            else:
                word[:, chosen] += shift[chosen].to(word)
        return copies


def _new_predictions(
    model: LanguageModel, site: Site, target: Target, edit: _Edit
) -> NDArray[np.float64] | None:
    """(conditions, 2): whether the word became another value of its lemma, and whether another word."""
    logits = model.logits(target.tokens, slice(target.start, target.stop), site, edit, 1 + len(_CONDITIONS))
    before, *after = logits[:, 0].argmax(dim=1).tolist()
    if before != target.tokens[target.start]:
        return None
    rival = np.isin(after, list(target.rivals))
    return np.stack([rival, ~rival & np.not_equal(after, before)], axis=1).astype(np.float64)


def _loss_changes(model: LanguageModel, site: Site, target: Target, edit: _Edit) -> NDArray[np.float64]:
    """(conditions, 1): the change in bits, averaged over the tokens after the word."""
    logits = model.logits(target.tokens, slice(target.stop - 1, -1), site, edit, 1 + len(_CONDITIONS))
    following = torch.tensor(target.tokens[target.stop :], device=logits.device)
    loss = torch.stack([torch.nn.functional.cross_entropy(copy, following) for copy in logits]).double()
    return ((loss[1:] - loss[0]) / math.log(2)).cpu().numpy()[:, None]


def _effects(outcomes: NDArray[np.float64], masked: bool) -> list[Effect]:
    """`outcomes` is (words, conditions, measures)."""
    words = len(outcomes)
    errors = outcomes[:, :, 0].std(axis=0) / math.sqrt(max(words - 1, 1))
    measures = ("other_value", "other_word") if masked else ("loss_change",)
    return [
        Effect(
            change=change, dimensions=which, standard_error=error, **dict(zip(measures, mean, strict=True))
        )
        for (change, which), mean, error in zip(
            _CONDITIONS, outcomes.mean(axis=0).tolist(), errors.tolist(), strict=True
        )
    ]
