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

from probing.data.dataset import Corpus, Task
from probing.devices import resolve_device
from probing.encoders.hf.checkpoint import Checkpoint, find_checkpoint
from probing.encoders.hf.models import load_architecture, load_language_model
from probing.encoders.hf.network import LanguageModel
from probing.encoders.naming import parse_source
from probing.errors import DimprobeError
from probing.interventions.targets import Target, Targets
from probing.probe.examples import Examples, Splits
from probing.progress import Progress, no_progress
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Effect, Intervention

_CONDITIONS: list[tuple[Literal["erase", "shift"], Literal["selected", "random"]]] = [
    ("erase", "selected"),
    ("erase", "random"),
    ("shift", "selected"),
    ("shift", "random"),
]
_BLOCK_EXAMPLES = 4096


def check_can_intervene(settings: ProbeSettings) -> Checkpoint:
    """Refuse a model that predicts no words. Needs no weights, so it can come before the embedding."""
    source = parse_source(settings.model)
    if source.kind == "transformer":
        checkpoint = find_checkpoint(source, settings.revision)
        if load_architecture(checkpoint).predicts:
            return checkpoint
    raise DimprobeError(
        f"An intervention needs a masked or causal language model from Hugging Face, and {settings.model} is "
        "neither. Leave out intervene, or use a model such as mBERT or GPT-2.",
        field="intervene",
    )


def intervene(
    corpus: Corpus,
    task: Task,
    splits: Splits,
    dimensions: list[int],
    layer: int,
    settings: ProbeSettings,
    *,
    progress: Progress = no_progress,
    allow_pickle: bool = False,
) -> Intervention:
    """The effects on a seeded sample of `settings.intervene` usable test words, or on all there are."""
    checkpoint = check_can_intervene(settings)
    device = resolve_device(settings.device)
    model = load_language_model(checkpoint, device, allow_pickle=allow_pickle, progress=progress)
    masked = model.kind == "masked"
    targets = Targets(corpus, task, load_architecture(checkpoint).tokenizer, masked=masked)
    means = _Means.of(splits.train, len(splits.values))
    random = np.random.default_rng(settings.seed)

    skipped: Counter[str] = Counter()
    usable = []
    for example in random.permutation(len(task.test.words)).tolist():
        if isinstance(target := targets.of(example), str):
            skipped[target] += 1
        else:
            usable.append(target)

    outcomes: list[NDArray[np.float64]] = []
    for target in usable:
        progress("intervening", len(outcomes), min(settings.intervene, len(usable)))
        if len(outcomes) == settings.intervene:
            break
        others = set(target.rivals.values()) or set(range(len(splits.values))) - {target.value}
        chance = random.choice(splits.train.width, len(dimensions), replace=False).tolist()
        edit = _Edit(target, means, int(random.choice(sorted(others))), dimensions, chance, settings.pooling)
        outcome = (_new_predictions if masked else _loss_changes)(model, layer, target, edit)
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
    model: LanguageModel, layer: int, target: Target, edit: _Edit
) -> NDArray[np.float64] | None:
    """(conditions, 2): whether the word became another value of its lemma, and whether another word."""
    logits = model.logits(target.tokens, slice(target.start, target.stop), layer, edit, 1 + len(_CONDITIONS))
    before, *after = logits[:, 0].argmax(dim=1).tolist()
    if before != target.tokens[target.start]:
        return None
    rival = np.isin(after, list(target.rivals))
    return np.stack([rival, ~rival & np.not_equal(after, before)], axis=1).astype(np.float64)


def _loss_changes(model: LanguageModel, layer: int, target: Target, edit: _Edit) -> NDArray[np.float64]:
    """(conditions, 1): the change in bits, averaged over the tokens after the word."""
    logits = model.logits(target.tokens, slice(target.stop - 1, -1), layer, edit, 1 + len(_CONDITIONS))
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
