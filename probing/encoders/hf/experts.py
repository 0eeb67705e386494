"""The neurons of a mixture of experts, as one vector for each token: each routed expert's, then the shared expert's.

A routed neuron's activation is the input of its expert's down projection, before the router's weight. It is 0 on a
token that is not routed to that expert, and changing it there does nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from probing.encoders.hf.hooks import Hooks, Wiring, block_lists, has_mlp, replacing_method
from probing.errors import DimprobeError

_SHARED = ("shared_expert", "shared_experts")
Swap = Callable[[int, Tensor], Tensor]
"""From a part, 0 for routed and 1 for shared, and its neurons by token, to the neurons that the model goes on with."""


@dataclass(frozen=True)
class Mixture:
    routed: Any
    """The module with every expert's weights, as transformers lays them out for all such models."""
    shared: Any
    """The shared expert's down projection, or None."""
    owner: nn.Module
    """The smallest module that runs both."""

    @classmethod
    def of(cls, block: nn.Module) -> Self | None:
        for parent in block.modules():
            routed: Any = getattr(parent, "experts", None)
            if hasattr(routed, "is_transposed"):
                shared = next((own for name in _SHARED if (own := getattr(parent, name, None))), None)
                return cls(routed, shared and shared.down_proj, parent if shared else routed)
        return None

    @property
    def shape(self) -> tuple[int, int]:
        """The number of routed experts, and the neurons of each."""
        count, *sides = self.routed.down_proj.shape
        return count, sides[not self.routed.is_transposed]

    @contextmanager
    def attached(self, hook: Callable[[Tensor], Tensor], shape: list[int]) -> Iterator[None]:
        """The shared expert may run before the others or after, so an edit takes a second pass of the mixture."""
        if self.routed.down_proj.element_size() < 2:
            raise DimprobeError(
                "Quantised experts cannot be read. Use the full model, or another site.", field="site"
            )
        plain = self.owner.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            def run(swap: Swap) -> Any:
                if self.owner is self.routed:
                    return self._routed(swap, *args, *kwargs.values())
                with ExitStack() as undo:
                    undo.enter_context(replacing_method(self.routed, "forward", partial(self._routed, swap)))
                    undo.enter_context(self.shared.register_forward_pre_hook(partial(_swap_shared, swap)))
                    return plain(*args, **kwargs)

            found: dict[int, Tensor] = {}
            output = run(found.setdefault)
            parts = [found[part] for part in sorted(found)]
            state = (torch.cat(parts, 1) if parts[1:] else parts[0]).unflatten(0, shape)
            if (edited := hook(state)) is state:
                return output
            swapped = edited.flatten(0, 1).split([part.shape[1] for part in parts], 1)
            return run(lambda part, _: swapped[part])

        with replacing_method(self.owner, "forward", forward):
            yield

    def written(self, changes: Tensor) -> Tensor:
        """What these changes to the neurons add to the mixture's output, at a router's weight of 1."""
        count, width = self.shape
        changes = changes.to(self.routed.down_proj)
        by_expert = changes[:, : count * width].unflatten(1, (count, width)).unbind(1)
        added: Any = sum(own @ self._matrix("down_proj", at) for at, own in enumerate(by_expert) if own.any())
        return (added + changes[:, count * width :] @ self.shared.weight.T if self.shared else added).float()

    def _routed(self, swap: Swap, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The routed experts' forward pass. `chosen` and `weights` are (tokens, experts of each token)."""
        routed = self.routed
        routes = {expert: torch.where(chosen == expert) for expert in chosen.unique().tolist()}
        neurons = hidden.new_zeros(len(hidden), *self.shape)
        for expert, (tokens, _) in routes.items():
            raised = self._projected("gate_up_proj" if routed.has_gate else "up_proj", expert, hidden[tokens])
            activate = routed._apply_gate if routed.has_gate else routed.act_fn
            neurons[tokens, expert] = activate(raised).to(neurons)
        neurons, output = swap(0, neurons.flatten(1)).unflatten(1, self.shape), torch.zeros_like(hidden)
        for expert, (tokens, slots) in routes.items():
            lowered = self._projected("down_proj", expert, neurons[tokens, expert])
            if getattr(routed, "has_post_expert_norm", False):
                lowered = routed._apply_post_expert_norm(lowered, chosen[tokens, slots])
            output = output.index_add(0, tokens, (lowered * weights[tokens, slots, None]).to(output))
        return output

    def _matrix(self, name: str, expert: int) -> Tensor:
        weight = getattr(self.routed, name)[expert]
        return weight if self.routed.is_transposed else weight.T

    def _projected(self, name: str, expert: int, inputs: Tensor) -> Tensor:
        outputs = inputs @ self._matrix(name, expert)
        return outputs + getattr(self.routed, f"{name}_bias")[expert] if self.routed.has_bias else outputs


def _swap_shared(swap: Swap, _module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    return swap(1, args[0].flatten(0, -2)).reshape(args[0].shape)


def neuron_site(stack: nn.Module, depth: int) -> str | None:
    """The site at which every block has neurons. None for a model that has no MLP, or that reuses one block."""
    blocks = next(iter(block_lists(stack, depth).values()), ())
    others = [each for each in blocks if not has_mlp(each)]
    if not blocks or not all(map(Mixture.of, others)):
        return None
    return "experts" if others else "mlp"


def experts_at(stack: nn.Module, depth: int, layer: int) -> tuple[int, int] | None:
    """The number of a block's routed experts, and the neurons of each."""
    blocks = next(iter(block_lists(stack, depth).values()), None)
    mixture = Mixture.of(blocks[layer - 1]) if blocks else None
    return mixture.shape if mixture else None


@contextmanager
def attached(wiring: Wiring, hooks: Hooks, shape: list[int]) -> Iterator[None]:
    """`Wiring.attached`, with the site experts too. In a block that has none, that site is its MLP."""
    plain = {}
    with ExitStack() as handles:
        for site, hook in hooks.items():
            if site.component != "experts":
                plain[site] = hook
            elif mixture := wiring.blocks and Mixture.of(wiring.blocks[site.layer - 1]):
                handles.enter_context(mixture.attached(hook, shape))
            else:
                plain[replace(site, component="mlp")] = hook
        with wiring.attached(plain, shape):
            yield
