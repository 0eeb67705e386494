"""Running one batch many times, with a different edit each time.

Three shortcuts make that cheap. Whatever finishes before the lowest site is recorded once and played back; a causal
model reads the tokens before the first edited one once; and where only a few words' logits are wanted, the head
computes no others.

A pair's score D is the log-probability of its answer less that of the other answer. A set's probability is
the sum of its members'.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from probing.edit.edits import Edit, Editor
from probing.edit.prompts import Prompt, Trial, Where
from probing.encoders.encoder import Site
from probing.encoders.hf.hooks import Hooks, replacing_method
from probing.encoders.hf.models import LanguageModel
from probing.encoders.hf.runner import pack
from probing.errors import DimprobeError
from probing.stats.intervals import Floats

Item = TypeVar("Item")

Found = TypeVar("Found")
Place = tuple[int, int]
"""An input of the batch, and a position in it."""


class Editable(Editor):
    """An editor for a language model, which tests once which of the three shortcuts give the plain pass's logits."""

    def __init__(self, model: LanguageModel, sites: Sequence[Site]) -> None:
        super().__init__(model.runner, sites)
        if not model.runner.ignores_padding:
            raise DimprobeError(
                f"Padding changes what {model.name} computes, so it cannot be edited in batches. Use another model.",
                field="model",
            )
        self.model, runner = model, model.runner
        hidden = runner.width(Site(runner.depth))
        # Backpropagation keeps about 40 residual widths per block and token, and an edit copies the dimensions a few
        # times.
        self._batch_tokens = runner.batch_tokens(40 * runner.depth * hidden + 6 * sum(self.widths.values()))
        self.below: list[nn.Module] = []
        self.narrows = self.caches = False
        places, negation = [(0, 1), (0, 3), (1, 2)], Edit("set", None, torch.tensor(0.0), 2.0)
        sample = partial(Rerun, self, [[5, 6, 7, 8], [8, 9, 5]], places, places, [3, 7])
        plain = sample().logits(negation)

        def agrees() -> bool:
            with suppress(LookupError, RuntimeError, AttributeError, TypeError, ValueError):
                return bool((sample().logits(negation) - plain).norm() <= 1e-3 * plain.norm())
            return False

        self.narrows = True
        self.narrows = agrees()
        # Linear attention updates its cached state in place, and no gradient could then pass through it.
        is_hybrid = "linear_attention" in (getattr(runner.stack.config, "layer_types", None) or ())
        self.caches = model.kind == "causal" and not is_hybrid
        self.caches = self.caches and agrees()
        self.below = self._finished_before(sites[0], sample())
        if not agrees():  # Some blocks have side effects, so their outputs cannot be replayed.
            self.below = []

    def batches(
        self,
        work: Callable[[list[Item]], Found],
        items: Iterable[Item],
        length: Callable[[Item], int],
        rows: Callable[[Item], int] = lambda _: 1,
    ) -> Iterator[Found]:
        """What `work` makes of the items, a batch at a time and in order. An item is `rows` inputs of that `length`."""
        batches = pack(items, length, self._batch_tokens, rows=rows, in_order=True)
        return self.model.runner.map(lambda _, batch: work(batch), batches, length)

    def _finished_before(self, site: Site, run: "Rerun") -> list[nn.Module]:
        """The largest modules that finish before the edited site, so that their outputs can be recorded and replayed.

        A module that runs more than once in a pass is left out.
        """
        finished: list[nn.Module] = []
        early: list[nn.Module] = []
        with ExitStack() as hooks:
            for module in self.model.model.modules():
                hooks.enter_context(module.register_forward_hook(lambda module, *_: finished.append(module)))
            run.hooked({site: lambda state: early.extend(finished) or state})  # type: ignore[func-returns-value]
        calls = Counter(finished)
        once = [module for module in early if calls[module] == 1]
        inner = {part for module in once for child in module.children() for part in child.modules()}
        return [module for module in once if module not in inner]


class Rerun:
    """One batch, ready to be run under many edits.

    Edits act at the `spots`. Logits are read at the `places`, for the whole vocabulary or only for `words`.
    """

    def __init__(
        self,
        editable: Editable,
        inputs: Sequence[list[int]],
        spots: Sequence[Place],
        places: Sequence[Place],
        words: list[int] | None = None,
    ) -> None:
        self._editable, self._words = editable, words
        model, self.device = editable.model, editable.model.runner.device
        start = min(at for _, at in (*spots, *places)) if editable.caches else 0
        self._spots, self._places = (
            tuple((torch.tensor(each) - torch.tensor([0, start])).T) for each in (spots, places)
        )
        self._inputs = model.runner.collate(inputs)
        if start:
            cache = model.runner.cache_after(model.runner.collate([tokens[:start] for tokens in inputs]))
            self._inputs |= {"input_ids": self._inputs["input_ids"][:, start:], "use_cache": True, **cache}
        self._outputs: dict[nn.Module, Any] = {}
        recorded: dict[nn.Module, Any] = {}
        seen: dict[Site, Tensor] = {}

        def keep(site: Site, state: Tensor) -> Tensor:
            seen[site] = editable.read(site, state[self._spots]).to(self.device)
            return state

        def record(module: nn.Module, _inputs: Any, output: Any) -> None:
            recorded[module] = copy.deepcopy(output)

        with model.runner.one_pass_at_a_time, ExitStack() as hooks:
            for module in editable.below:
                hooks.enter_context(module.register_forward_hook(record, prepend=True))
            self.unchanged = self.hooked({site: partial(keep, site) for site in editable.widths})
        self._outputs = recorded
        self.values = torch.cat([seen[site] for site in editable.widths], 1)  # (spots, dimensions)

    def logits(self, edit: Edit) -> Tensor:
        """The logits under this edit: (places, vocabulary or words).

        They have a gradient if the edit's strength does.
        """
        hooks = self._editable.hooks(replace(edit, where=self._spots))
        return self.hooked(hooks, with_gradient=torch.as_tensor(edit.strength).requires_grad)

    def hooked(self, hooks: Hooks, *, with_gradient: bool = False) -> Tensor:
        model = self._editable.model
        runner, narrow = model.runner, self._words is not None and self._editable.narrows
        with runner.one_pass_at_a_time, ExitStack() as changes:
            for module, output in self._outputs.items():
                changes.enter_context(replacing_method(module, "forward", partial(_play_back, output)))
            # The head is the costliest layer, so it gets only the places that are read.
            only_places = {Site(runner.depth): lambda state: state[self._places][None]}
            inputs = copy.deepcopy(self._inputs)  # A pass adds to its cache.
            logits = runner.logits(
                inputs, hooks, only_places, gradient=with_gradient, words=self._words if narrow else None
            )
        if logits.shape[:2] != (1, len(self._places[0])):
            raise DimprobeError(f"{model.name} cannot be edited. Use another model.", field="model")
        wanted = logits[0] if narrow or self._words is None else logits[0][:, self._words]
        return wanted.to(self.device, torch.float32)


def _play_back(output: Any, *_args: Any, **_kwargs: Any) -> Any:
    return copy.deepcopy(output)  # What comes next may change it in place.


class _Scored:
    """A batch of prompts, with the means to turn its logits into each pair's D. `owners` gives each prompt's pair."""

    def __init__(
        self, editable: Editable, prompts: Sequence[Prompt], owners: Sequence[int], spots: Sequence[Place]
    ) -> None:
        reads = [
            ((row, at), choice, sign, owners[row])
            for row, prompt in enumerate(prompts)
            for at, choice, sign in prompt.reads
        ]
        places, choices, signs, pairs = zip(*reads, strict=True)
        # Where both answers are read at the same places, the softmax's denominator cancels.
        words = sorted(set(chain.from_iterable(choices))) if len(prompts) == len(set(owners)) else None
        distinct = {place: number for number, place in enumerate(dict.fromkeys(places))}
        self.run = Rerun(editable, [prompt.tokens for prompt in prompts], spots, list(distinct), words)
        columns = [torch.tensor(np.searchsorted(words, choice) if words else choice) for choice in choices]
        self._columns = pad_sequence(columns, batch_first=True, padding_value=-1).to(self.run.device)
        self._places, self._signs, self._pairs = (
            torch.tensor(each, device=self.run.device)
            for each in ([distinct[place] for place in places], signs, pairs)
        )
        self.unchanged = self.of(self.run.unchanged)

    def of(self, logits: Tensor) -> Tensor:
        members = logits[self._places[:, None], self._columns].masked_fill(self._columns < 0, -torch.inf)
        terms = (members.logsumexp(1) - logits.logsumexp(1)[self._places]) * self._signs
        return terms.new_zeros(int(self._pairs[-1]) + 1).index_add(0, self._pairs, terms)


class PatchedBatch:
    """A batch of pairs. `clean` is each pair's D before any patch, and `other` the D of a full recovery."""

    def __init__(
        self, editable: Editable, trials: Sequence[Trial], position: Where, mean: Tensor | None
    ) -> None:
        self.trials = trials
        prompts = [prompt for trial in trials for prompt in trial.prompts]
        owners = [number for number, trial in enumerate(trials) for _ in trial.prompts]
        spots = [(row, at) for row, prompt in enumerate(prompts) for at in prompt.positions(position)]
        self._own = _Scored(editable, prompts, owners, spots)
        self._owners = torch.tensor([owners[row] for row, _ in spots])
        self.offsets = [at - prompts[row].last for row, at in spots]
        self.values, self.clean = self._own.run.values, _array(self._own.unchanged)
        if prompts[0].other:
            counterparts = [(row, prompts[row].sources[at]) for row, at in spots]
            other = _Scored(
                editable, [prompt.other for prompt in prompts if prompt.other], owners, counterparts
            )
            self.sources, self.other = other.run.values, _array(other.unchanged)
        else:
            self.sources = self.values if mean is None else mean.expand_as(self.values)
            self.other = np.zeros_like(self.clean)

    def patched(self, dimensions: list[int] | None = None) -> Floats:
        """Each pair's D with these dimensions patched, or all."""
        sources = self.sources if dimensions is None else self.sources[:, dimensions]
        return _array(self.preferences(Edit("set", dimensions, sources)))

    def kept(self, dimensions: list[int]) -> Floats:
        """Each pair's D with every dimension patched except these, which are computed from the patched layers below."""
        strength = self.values.new_ones(self.values.shape[1])
        strength[dimensions] = 0
        return _array(self.preferences(Edit("set", None, self.sources, strength)))

    def effects(self) -> Floats:
        """Attribution patching: how much patching each dimension alone lowers the sum of D, to first order."""
        return self._slopes(None, self.sources, self.sources.shape[1:])

    def effects_by_spot(self, dimensions: list[int]) -> Floats:
        """The same for each patched sub-token by itself: (spots, these dimensions)."""
        return self._slopes(dimensions, self.sources[:, dimensions], (len(self.sources), len(dimensions)))

    def movable(self) -> NDArray[np.bool_]:
        """The dimensions that a patch would change at all."""
        return (self.sources != self.values).any(0).cpu().numpy()

    def pooled(self, rows: Tensor) -> NDArray[np.float32]:
        """`values` or `sources`, averaged over each pair's patched positions."""
        sums = torch.zeros(len(self.trials), rows.shape[1]).index_add(0, self._owners, rows.cpu())
        return (sums / self._owners.bincount()[:, None]).numpy()

    @torch.enable_grad()
    def _slopes(self, dimensions: list[int] | None, sources: Tensor, shape: Sequence[int]) -> Floats:
        strength = sources.new_zeros(shape, requires_grad=True)
        total = self.preferences(Edit("set", dimensions, sources, strength)).sum()
        return -_array(torch.autograd.grad(total, strength)[0])

    def preferences(self, edit: Edit) -> Tensor:
        """Each pair's D under any edit of the patched positions."""
        return self._own.of(self._own.run.logits(edit))


class Patcher:
    """Makes batches to patch at one position. For mean ablation it first takes the mean over the training pairs."""

    def __init__(self, editable: Editable, train: Sequence[Trial], position: Where) -> None:
        self._editable, self._position = editable, position
        self._mean: Tensor | None = None
        if not train[0].prompts[0].other:
            totals = self.map(lambda batch: (batch.values.sum(0), len(batch.values)), train)
            sums, counts = zip(*totals, strict=True)
            self._mean = torch.stack(sums).sum(0) / sum(counts)

    def map(self, work: Callable[[PatchedBatch], Found], trials: Sequence[Trial]) -> Iterator[Found]:
        """What `work` makes of each batch. Batches are of similar lengths, and so not in the order given.

        A batch that runs out of memory comes again in halves, so `work` must keep nothing itself.
        """

        def patched(batch: list[Trial]) -> Found:
            return work(PatchedBatch(self._editable, batch, self._position, self._mean))

        ordered = sorted(trials, key=lambda trial: (len(trial.prompts), _longest(trial)))
        for _, alike in groupby(ordered, lambda trial: len(trial.prompts)):
            yield from self._editable.batches(patched, alike, _longest, lambda trial: len(trial.prompts))


def _longest(trial: Trial) -> int:
    return max(len(prompt.tokens) for prompt in trial.prompts)


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().double().numpy()
