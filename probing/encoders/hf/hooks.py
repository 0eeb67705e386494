"""Attaching a function to a site, so that it sees and may replace the model's state there."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from probing.encoders.encoder import Site
from probing.encoders.hf.anatomy import branch_end, own_path, projection
from probing.errors import DimprobeError

Hooks = Mapping[Site, Callable[[Tensor], Tensor]]
"""For each site, from its state, (inputs, positions, width), to the state that the model goes on with."""


@dataclass(frozen=True)
class Wiring:
    """Which module each site is. Layer `n`'s residual enters block `n + 1`, and the last follows any final norm."""

    stack: nn.Module
    depth: int
    blocks: nn.ModuleList | None
    """None for a model such as ALBERT, which reuses one block."""

    @contextmanager
    def attached(self, hooks: Hooks, shape: list[int]) -> Iterator[None]:
        """`shape` must hold the current pass's numbers of inputs and positions whenever a hook runs."""
        with ExitStack() as handles:
            for site, hook in hooks.items():
                module, at_input = self._module_of(site)
                if site.component == "residual_mid":
                    entering: list[Tensor] = []
                    block, _ = self._module_of(Site(site.layer - 1))
                    note = partial(_on_input, partial(noted, entering))
                    handles.enter_context(block.register_forward_pre_hook(note, with_kwargs=True))
                    hook = partial(_after_attention, hook, entering)
                by_token = partial(_by_token, hook, shape)
                handles.enter_context(
                    module.register_forward_pre_hook(partial(_on_input, by_token), with_kwargs=True)
                    if at_input
                    else module.register_forward_hook(partial(_on_output, by_token))
                )
            yield

    def _module_of(self, site: Site) -> tuple[nn.Module, bool]:
        """The module, and whether the site is its input or its output."""
        kind, _, path = site.component.partition(":")
        if path:
            path = own_path(self.stack, path.replace("*", str(site.layer - 1)))
            return self.stack.get_submodule(path), kind == "input"
        if kind == "residual" and site.layer == self.depth and not site.sae:
            return self.stack, False
        if kind == "residual":
            if self.blocks is None:
                raise DimprobeError(
                    f"This model does not run its blocks one after another, so only layer {self.depth} can be changed.",
                    field="layers",
                )
            return (self.blocks[-1], False) if site.layer == self.depth else (self.blocks[site.layer], True)
        block = self.blocks[site.layer - 1] if self.blocks else None
        if kind == "residual_mid":
            return branch_end(self.stack, block, "attention"), False
        if kind.endswith("_output"):
            return branch_end(self.stack, block, kind.removesuffix("_output")), False
        return projection(self.stack, block, kind), True


def _on_input(hook: Callable[[Tensor], Tensor], _module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if args:
        return (hook(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": hook(kwargs["hidden_states"])}


def _on_output(hook: Callable[[Tensor], Tensor], _module: nn.Module, _args: Any, output: Any) -> Any:
    if isinstance(output, Mapping):
        output.last_hidden_state = hook(output.last_hidden_state)  # type: ignore[attr-defined]
        return output
    return hook(output) if isinstance(output, Tensor) else (hook(output[0]), *output[1:])


def _by_token(hook: Callable[[Tensor], Tensor], shape: list[int], state: Tensor) -> Tensor:
    if state.ndim == 2 and len(state) == math.prod(shape):  # OPT flattens the batch for its MLP.
        return hook(state.reshape(*shape, -1)).flatten(0, 1)
    # Gemma 3n has several streams, and computes on the first.
    if state.ndim == 4 and list(state.shape[1:3]) == shape:
        return torch.cat([hook(state[0])[None], state[1:]])
    return hook(state)


def _after_attention(hook: Callable[[Tensor], Tensor], entering: list[Tensor], added: Tensor) -> Tensor:
    """No module gives the residual between a block's two branches, so it changes through what attention adds."""
    state = entering.pop() + added
    return added + (hook(state.clone()) - state)


def noted(states: list[Tensor], state: Tensor) -> Tensor:
    states.append(state)
    return state
