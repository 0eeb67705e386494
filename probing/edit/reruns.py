"""Running one batch many times, with a different edit each time.

Three shortcuts make that cheap. Whatever finishes before the lowest site is recorded once and played back; a causal
model reads the tokens before the first edited one once; and where only a few words' logits are wanted, the head
computes no others.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from probing.edit.edits import Edit, Editor
from probing.encoders.encoder import Site
from probing.encoders.hf.hooks import Hooks
from probing.encoders.hf.models import LanguageModel
from probing.encoders.hf.runner import pack
from probing.errors import DimprobeError

Item = TypeVar("Item")

Found = TypeVar("Found")
Place = tuple[int, int]
"""An input of the batch, and a position in it."""


class Editable(Editor):
    """Sites of a language model. Each shortcut is taken only if it gives what the plain pass does."""

    def __init__(self, model: LanguageModel, sites: Sequence[Site]) -> None:
        super().__init__(model.runner, sites)
        if not model.runner.ignores_padding:
            raise DimprobeError(
                f"Padding changes what {model.name} computes, so it cannot be edited in batches. Use another model.",
                field="model",
            )
        self.model, runner = model, model.runner
        hidden = runner.width(Site(runner.depth))
        # A gradient keeps about 40 residual widths of each block, and an edit makes a few copies of the dimensions.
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
        self.caches = model.kind == "causal"
        self.caches = self.caches and agrees()
        self.below = self._finished_before(sites[0], sample())
        if not agrees():  # Some blocks leave more behind than their output.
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
        """The outermost modules that do, of those that run only once in a pass."""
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
    """Edits act at the `spots`. Logits are read at the `places`: of all the vocabulary, or of the `words` alone."""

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
        """(places, vocabulary or words). They have a gradient if the edit's strength asks for one."""
        hooks = self._editable.hooks(replace(edit, where=self._spots))
        return self.hooked(hooks, with_gradient=torch.as_tensor(edit.strength).requires_grad)

    def hooked(self, hooks: Hooks, *, with_gradient: bool = False) -> Tensor:
        model = self._editable.model
        runner, narrow = model.runner, self._words is not None and self._editable.narrows
        with runner.one_pass_at_a_time, ExitStack() as changes:
            for module, output in self._outputs.items():
                changes.enter_context(_replacing_forward(module, partial(_play_back, output)))
            if narrow:
                head = model.model.get_output_embeddings()
                bias = None if head.bias is None else head.bias[self._words]
                few_words = partial(nn.functional.linear, weight=head.weight[self._words], bias=bias)
                changes.enter_context(_replacing_forward(head, few_words))
            # The head is the costliest layer, so it gets only the places that are read.
            only_places = {Site(runner.depth): lambda state: state[self._places][None]}
            inputs = copy.deepcopy(self._inputs)  # A pass adds to its cache.
            logits = runner.logits(inputs, hooks, only_places, gradient=with_gradient)
        if logits.shape[:2] != (1, len(self._places[0])):
            raise DimprobeError(f"{model.name} cannot be edited. Use another model.", field="model")
        wanted = logits[0] if narrow or self._words is None else logits[0][:, self._words]
        return wanted.to(self.device, torch.float32)


def _play_back(output: Any, *_args: Any, **_kwargs: Any) -> Any:
    return copy.deepcopy(output)  # What comes next may change it in place.


@contextmanager
def _replacing_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")  # A model that spans GPUs has one already.
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own:
            vars(module)["forward"] = own
