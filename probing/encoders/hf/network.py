"""Reading and editing a transformer's hidden states, without running the blocks above those wanted."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from probing.encoders.hf.subtokens import WordTokenizer
from probing.errors import DimprobeError


class _DeepEnough(Exception):  # noqa: N818
    """Ends a forward pass early."""


class Network:
    """A stack of `depth` blocks. Layer `n` is what enters block `n + 1`; the last follows any final norm."""

    def __init__(self, stack: Any, depth: int) -> None:
        self.depth = depth
        self.device: torch.device = stack.device
        self._stack = stack
        self._one_pass_at_a_time = threading.RLock()  # Hooks belong to the model, not to a call.
        stack.config.use_cache = False

        self._sample = tokens = torch.arange(5, 11, device=self.device).view(2, 3)
        mask = torch.ones_like(tokens)
        reference = self._reported_states(tokens, mask)
        self.widths = [state.shape[-1] for state in reference]
        self._blocks = self._find_blocks(tokens, mask, reference)

    @property
    def has_plain_blocks(self) -> bool:
        """False for the likes of ALBERT, which reuses one block: those always run to the top."""
        return self._blocks is not None

    def sample_output(self) -> Tensor:
        return self.hidden_states(self._sample, torch.ones_like(self._sample), [self.depth])[0]

    def hidden_states(self, tokens: Tensor, mask: Tensor, layers: list[int]) -> list[Tensor]:
        """These layers, in ascending order: (inputs, tokens, width) each."""
        with self._one_pass_at_a_time:
            if self._blocks is not None:
                return self._hooked_states(self._blocks, tokens, mask, layers)
            states = self._reported_states(tokens, mask)
        return [states[layer] for layer in layers]

    @contextmanager
    def editing(self, layer: int, edit: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """While this lasts, what lies above a layer sees `edit` of it."""

        def edit_output(_module: nn.Module, _inputs: Any, output: Any) -> Any:
            output.last_hidden_state = edit(output.last_hidden_state)
            return output

        with self._one_pass_at_a_time:
            if layer == self.depth:
                hook = self._stack.register_forward_hook(edit_output)
            else:
                assert self._blocks is not None, "check has_plain_blocks first"
                hook = _on_input(self._blocks[layer], edit)
            with hook:
                yield

    @torch.inference_mode()
    def _reported_states(self, tokens: Tensor, mask: Tensor) -> list[Tensor]:
        output = self._stack(input_ids=tokens, attention_mask=mask, output_hidden_states=True)
        # Longformer and its like pad further by themselves.
        states = [state[:, : tokens.shape[1]] for state in output.hidden_states]
        if len(states) != self.depth + 1 or any(state.shape[:2] != tokens.shape for state in states):
            raise ValueError("it does not give one vector for each sub-token at each layer")
        return states

    @torch.inference_mode()
    def _hooked_states(
        self, blocks: nn.ModuleList, tokens: Tensor, mask: Tensor, layers: list[int]
    ) -> list[Tensor]:
        states = []

        def keep(layer: int, state: Tensor) -> Tensor:
            states.append(state)
            if layer == layers[-1]:
                raise _DeepEnough
            return state

        with ExitStack() as hooks, suppress(_DeepEnough):
            for layer in layers:
                if layer < self.depth:
                    hooks.enter_context(_on_input(blocks[layer], partial(keep, layer)))
            top = self._stack(input_ids=tokens, attention_mask=mask).last_hidden_state
            states.append(top)
        return states

    def _find_blocks(self, tokens: Tensor, mask: Tensor, reference: list[Tensor]) -> nn.ModuleList | None:
        """The list of blocks, trusted only if hooking it gives what the model itself reports."""
        for module in self._stack.modules():
            if isinstance(module, nn.ModuleList) and len(module) == self.depth:
                with suppress(KeyError):
                    states = self._hooked_states(module, tokens, mask, list(range(self.depth + 1)))
                    if len(states) == len(reference) and all(map(_same, states, reference)):
                        return module
        return None


def _on_input(block: nn.Module, edit: Callable[[Tensor], Tensor]) -> torch.utils.hooks.RemovableHandle:
    def hook(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (edit(args[0]), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": edit(kwargs["hidden_states"])}

    return block.register_forward_pre_hook(hook, with_kwargs=True)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-3, atol=1e-4, equal_nan=True)


Objective = Literal["masked", "causal"]


@dataclass(frozen=True)
class LanguageModel:
    name: str
    kind: Objective
    model: Any
    network: Network
    """The part of `model` below its head."""
    tokenizer: WordTokenizer

    @torch.inference_mode()
    def logits(
        self, tokens: list[int], positions: slice, layer: int, edit: Callable[[Tensor], Tensor], copies: int
    ) -> Tensor:
        """(copies, positions, vocabulary). `edit` makes that many copies of a layer's state, and alters them."""
        top = self.network.depth
        if layer != top and not self.network.has_plain_blocks:
            raise DimprobeError(
                f"{self.name} does not run its blocks one after another, so only layer {top} can be changed.",
                field="intervene",
            )
        edited = []

        def edit_once(state: Tensor) -> Tensor:
            edited.append(layer)
            return edit(state)

        # Blocks expect the batch that the model was given; the head takes any. It is also the costliest
        # layer, so it gets only the positions that are read.
        inputs = torch.tensor([tokens] * (1 if layer == top else copies), device=self.network.device)
        with (
            self.network.editing(layer, edit_once),
            self.network.editing(top, lambda state: state[:, positions]),
        ):
            logits = self.model(input_ids=inputs, attention_mask=torch.ones_like(inputs)).logits
        if edited != [layer] or logits.shape[:2] != (copies, len(tokens[positions])):
            raise DimprobeError(
                f"Layer {layer} of {self.name} cannot be changed. Use another model.", field="intervene"
            )
        return logits
