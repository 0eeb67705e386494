"""Does the model use the selected dimensions? Change them in one word, and run the rest of the model.

    erase:  h[D] ← μ[D]                      μ: the mean over train
    shift:  h[D] ← h[D] + μ_w[D] − μ_v[D]    v: the word's value; w: another

D is the selected dimensions; as many random ones, drawn anew for each word; or, as the positive control, all.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from probing.data.conllu import NO_VALUE
from probing.data.dataset import Dataset, Task
from probing.edit.edits import Edit
from probing.edit.reruns import Editable, Place, Rerun
from probing.encoders.encoder import Encoder, Layout
from probing.encoders.hf.preprocessing import windows_of
from probing.encoders.hf.subtokens import Pieces, SpanTokenizer
from probing.progress import Progress, no_progress
from probing.schema.results import Effect, Intervention


@dataclass(frozen=True)
class UsableWord:
    """One test word, in the input that gave it its vector."""

    tokens: list[int]
    start: int
    stop: int
    """The word is `tokens[start:stop]`."""
    value: int
    rivals: dict[int, int]
    """For a masked model: the tokens that spell the same lemma with another value, and that value."""

    def pooled(self, pooling: str) -> range:
        """The sub-tokens that the probe saw."""
        whole = range(self.start, self.stop)
        return {"first": whole[:1], "last": whole[-1:]}.get(pooling, whole)


class UsableWords:
    """The task's test words, each in its input or as the reason why it cannot be used."""

    def __init__(self, dataset: Dataset, task: Task, tokenizer: SpanTokenizer, *, masked: bool) -> None:
        self._dataset = dataset
        self._task = task
        self._tokenizer = tokenizer
        self._masked = masked
        self._paradigms = _paradigms(dataset, task) if masked else {}
        self._pieces: Pieces = tokenizer.learn(chain.from_iterable(self._paradigms.values()), {})

    def of(self, example: int) -> UsableWord | str:
        word, value = int(self._task.test.spans[example]), int(self._task.test.labels[example])
        sentence = int(self._dataset.spans.input_of(self._task.test.spans[example]))
        self._tokenizer.learn(self._dataset.spans.in_text(sentence), self._pieces)
        own = self._pieces[self._dataset.spans.forms[word]]
        if not own:
            return "no sub-token"

        rivals: dict[int, int] = {}
        if self._masked:
            if not self._is_one_token(own):
                return "not one sub-token"
            for form, other in self._paradigms.get(self._dataset.lemmas[word], {}).items():
                # An uncased model reads "Dogs" and "dogs" alike, so the comparison is of tokens.
                if other != value and self._is_one_token(self._pieces[form]) and self._pieces[form] != own:
                    rivals[self._pieces[form][0]] = other
            if not rivals:
                return "its lemma has no form of one sub-token with another value"

        (text,) = self._tokenizer.tokenise(self._dataset.spans, [sentence], self._pieces)
        tokens, (_, start, stop, _) = next(
            (window.content, piece)
            for window in windows_of(text, self._tokenizer)
            for piece in window.pieces
            if piece.example == word
        )
        if not self._masked:
            tokens = tokens[: len(tokens) - len(self._tokenizer.closing)]
            if stop == len(tokens):
                return "nothing follows it"
        return UsableWord(tokens, start, stop, value, rivals)

    def _is_one_token(self, pieces: list[int]) -> bool:
        return len(pieces) == 1 and pieces[0] != self._tokenizer.unknown


def _paradigms(dataset: Dataset, task: Task) -> dict[str, dict[str, int]]:
    """Each lemma's forms in any split, with the value that each has most often."""
    counts = Counter(
        (dataset.lemmas[word], dataset.spans.forms[word], value)
        for part in (task.train, task.dev, task.test)
        for word, value in zip(part.spans.tolist(), part.labels.tolist(), strict=True)
        if dataset.lemmas[word] != NO_VALUE
    )
    paradigms: dict[str, dict[str, int]] = defaultdict(dict)
    for (lemma, form, value), _ in counts.most_common():
        paradigms[lemma].setdefault(form, value)
    return dict(paradigms)


_Logits = Callable[[list[UsableWord], list[Place]], Iterator[Tensor]]
_CONDITIONS: list[tuple[Literal["erase", "shift"], Literal["selected", "random", "whole"]]] = [
    ("erase", "selected"),
    ("erase", "random"),
    ("shift", "selected"),
    ("shift", "random"),
    ("erase", "whole"),
    ("shift", "whole"),
]


def intervene(
    encoder: Encoder,
    layout: Layout,
    dataset: Dataset,
    task: Task,
    means: NDArray[np.floating],
    dimensions: list[int],
    words: int,
    seed: int,
    progress: Progress = no_progress,
) -> Intervention:
    """The effects on a seeded sample of this many usable test words. `means` is (values, the layout's width)."""
    model = encoder.language_model(progress)
    masked = model.kind == "masked"
    test, random = UsableWords(dataset, task, model.tokenizer, masked=masked), np.random.default_rng(seed)
    found = [test.of(example) for example in random.permutation(len(task.test.spans)).tolist()]
    skipped = Counter(reason for reason in found if isinstance(reason, str))
    usable = [word for word in found if isinstance(word, UsableWord)]
    editable, pooling = Editable(model, layout.sites), encoder.recorded()["pooling"]
    overall = torch.tensor(np.average(means, 0, np.bincount(task.train.labels, minlength=len(means))))

    def logits(batch: list[UsableWord], places: list[Place]) -> Iterator[Tensor]:
        """Of the unchanged model, and then under each condition."""
        chance, gaps = torch.zeros(len(batch), layout.width, dtype=torch.bool), []
        for row, word in enumerate(batch):
            chance[row, random.choice(layout.width, len(dimensions), replace=False)] = True
            others = set(word.rivals.values()) or set(range(len(means))) - {word.value}
            gaps.append(torch.tensor(means[random.choice(sorted(others))] - means[word.value]).float())
        spots = [(row, at) for row, word in enumerate(batch) for at in word.pooled(pooling)]
        run, rows = Rerun(editable, [word.tokens for word in batch], spots, places), [row for row, _ in spots]
        selected = torch.zeros(layout.width).index_fill(0, torch.tensor(dimensions), 1)
        strengths = {"selected": selected, "random": chance[rows], "whole": torch.tensor(1.0)}
        edits = {"erase": Edit("set", None, overall), "shift": Edit("add", None, torch.stack(gaps)[rows])}
        yield run.unchanged
        for change, which in _CONDITIONS:
            yield run.logits(replace(edits[change], strength=strengths[which]))

    outcomes: list[NDArray[np.float64]] = []
    measure = _new_predictions if masked else _loss_changes
    progress("intervening", 0, 1)
    for batch in editable.batches(
        lambda batch: list(measure(batch, logits)),
        usable if masked else usable[:words],
        lambda word: len(word.tokens),
    ):
        progress("intervening", len(outcomes), min(words, len(usable)))
        for outcome in batch:
            if outcome is not None and len(outcomes) < words:
                outcomes.append(outcome)
            elif len(outcomes) < words:
                skipped["the unchanged model predicts another word"] += 1
        if len(outcomes) == words:
            break
    effects = _effects(np.array(outcomes), masked) if outcomes else []
    return Intervention(model_kind=model.kind, words=len(outcomes), skipped=dict(skipped), effects=effects)


def _new_predictions(batch: list[UsableWord], logits: _Logits) -> Iterator[NDArray[np.float64] | None]:
    """For each word, (conditions, 2): whether it became another value of its lemma, and whether another word."""
    places = [(row, word.start) for row, word in enumerate(batch)]
    predictions = torch.stack([each.argmax(1) for each in logits(batch, places)], 1)
    for word, (before, *after) in zip(batch, predictions.tolist(), strict=True):
        rival = np.isin(after, list(word.rivals))
        outcome = np.stack([rival, ~rival & np.not_equal(after, before)], axis=1).astype(np.float64)
        yield outcome if before == word.tokens[word.start] else None


def _loss_changes(batch: list[UsableWord], logits: _Logits) -> Iterator[NDArray[np.float64]]:
    """For each word, (conditions, 1): the change in bits, averaged over the tokens after it."""
    places = [(row, at - 1) for row, word in enumerate(batch) for at in range(word.stop, len(word.tokens))]
    wanted = torch.tensor([batch[row].tokens[at + 1] for row, at in places])
    losses = [cross_entropy(each, wanted.to(each.device), reduction="none") for each in logits(batch, places)]
    for own in torch.stack(losses).double().split([len(word.tokens) - word.stop for word in batch], dim=1):
        yield ((own[1:] - own[0]).mean(1) / math.log(2)).cpu().numpy()[:, None]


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
