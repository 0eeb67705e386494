"""A transformer with its word-predicting head, run with one layer edited."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from probing.embeddings.network import Network
from probing.errors import DimprobeError

Prediction = Literal["masked", "causal"]


@dataclass(frozen=True)
class LanguageModel:
    name: str
    kind: Prediction
    model: Any
    network: Network
    """The part of `model` below its head."""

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
