"""A tagger in training, and its checkpoint.

That is one safetensors file, with its JSON in the header, so that a single rename replaces all of it.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from probing.errors import DimprobeError
from probing.io.disk import replacing
from probing.schema.fields import Record
from probing.schema.tagger_jobs import Epoch
from probing.tagger.network.tagger import Tagger, copy_weights
from probing.tagger.vocabulary import Sentence


class _Header(Record):
    format_version: Literal[1] = 1
    identity: dict[str, Any]
    epochs: list[Epoch]


class Trainer:
    def __init__(
        self, tagger: Tagger, learning_rate: float, table_learning_rate: float | None = None
    ) -> None:
        self.tagger = tagger
        rates = {True: table_learning_rate or learning_rate, False: learning_rate}
        # In the tagger's own order, by which a checkpoint numbers them.
        groups = [
            {"params": [weights for _, weights in group], "full_rate": rates[are_tables]}
            for are_tables, group in groupby(tagger.named_parameters(), lambda named: "_tables" in named[0])
        ]
        self.optimiser = torch.optim.Adam(groups, fused=True)
        self.epochs: list[Epoch] = []
        self.best_weights: dict[str, torch.Tensor] = {}

    @property
    def best(self) -> Epoch:
        """The earliest of the epochs with the highest micro F1 on dev."""
        return max(self.epochs, key=lambda epoch: epoch.dev.micro_f1)

    @property
    def epochs_since_best(self) -> int:
        return len(self.epochs) - self.best.epoch if self.epochs else 0

    def step(self, language: str, sentences: Sequence[Sentence], pace: float = 1) -> float:
        """Learn from one batch, at this share of the step sizes, and return its loss."""
        for group in self.optimiser.param_groups:
            group["lr"] = pace * group["full_rate"]
        self.optimiser.zero_grad()
        loss = self.tagger.loss(sentences, language)
        loss.backward()
        self.optimiser.step()
        return loss.item()

    def add(self, epoch: Epoch) -> None:
        self.epochs.append(epoch)
        if self.best is epoch:
            self.best_weights = copy_weights(self.tagger)

    def save(self, path: Path, identity: dict[str, Any]) -> None:
        groups = {"last": copy_weights(self.tagger), "best": self.best_weights}
        groups |= {str(number): moments for number, moments in self.optimiser.state_dict()["state"].items()}
        tensors = {
            f"{group}/{name}": tensor.cpu().contiguous()
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        header = _Header(identity=identity, epochs=self.epochs).model_dump_json()
        with replacing(path, alone=True) as draft:
            draft.write_bytes(safetensors.torch.save(tensors, {"dimprobe": header}))

    def restore(self, path: Path, identity: dict[str, Any]) -> None:
        """`identity` names the inputs, whose files may have changed since the checkpoint was saved."""
        groups: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        try:
            with safe_open(path, "pt") as file:
                header = _Header.model_validate_json((file.metadata() or {})["dimprobe"])
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    group, name = key.split("/")
                    groups[group][name] = file.get_tensor(key).clone()
            if not (changed := [name for name in identity if header.identity.get(name) != identity[name]]):
                self.tagger.load_state_dict(groups.pop("last"))
                self.epochs, self.best_weights = list(header.epochs), groups.pop("best")
                moments = {int(number): group for number, group in groups.items()}
                self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
                return
            fault = f"is from a training run that differs in: {', '.join(changed)}"
        except (OSError, SafetensorError, KeyError, RuntimeError, ValueError):
            fault = "is damaged, or is from another version of dimprobe"
        raise DimprobeError(
            f"The checkpoint {fault}. Train from the start: add --fresh, or submit a new job."
        )
