"""The state of training after an epoch.

It is one safetensors file, with its JSON in the header, so that a single rename replaces all of it.
"""

from collections import defaultdict
from dataclasses import dataclass, field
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


class _Header(Record):
    format_version: Literal[1] = 1
    identity: dict[str, Any]
    epochs: list[Epoch]


@dataclass
class TrainingState:
    identity: dict[str, Any]
    """The settings and data that a checkpoint must share with this run to be resumed by it."""
    tagger: Tagger
    optimiser: torch.optim.Adam
    epochs: list[Epoch] = field(default_factory=list)
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def best(self) -> Epoch:
        """The earliest of the epochs with the highest micro F1 on dev."""
        return max(self.epochs, key=lambda epoch: epoch.dev.micro_f1)

    @property
    def epochs_since_best(self) -> int:
        return len(self.epochs) - self.best.epoch if self.epochs else 0

    def add(self, epoch: Epoch) -> None:
        self.epochs.append(epoch)
        if self.best is epoch:
            self.best_weights = copy_weights(self.tagger)

    def save(self, path: Path) -> None:
        groups = {"last": copy_weights(self.tagger), "best": self.best_weights}
        groups |= {str(number): moments for number, moments in self.optimiser.state_dict()["state"].items()}
        tensors = {
            f"{group}/{name}": tensor.cpu().contiguous()
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        header = _Header(identity=self.identity, epochs=self.epochs).model_dump_json()
        with replacing(path, alone=True) as draft:
            draft.write_bytes(safetensors.torch.save(tensors, {"dimprobe": header}))

    def restore(self, path: Path) -> None:
        unreadable = DimprobeError(
            f"The checkpoint {path} is damaged, or is from another version of dimprobe. "
            "Delete it to train from the start."
        )
        groups: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        try:
            with safe_open(path, "pt") as file:
                header = _Header.model_validate_json((file.metadata() or {})["dimprobe"])
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    group, name = key.split("/")
                    groups[group][name] = file.get_tensor(key).clone()
        except (OSError, SafetensorError, KeyError, ValueError):
            raise unreadable from None

        if changed := [name for name, value in self.identity.items() if header.identity.get(name) != value]:
            raise DimprobeError(
                f"{path} is from a training run that differs in: {', '.join(changed)}. Repeat that run's "
                "options to resume it, choose another folder, or delete the file to train from the start."
            )
        try:
            self.tagger.load_state_dict(groups.pop("last"))
            self.best_weights = groups.pop("best")
            moments = {int(number): group for number, group in groups.items()}
            self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        except (KeyError, RuntimeError, ValueError):
            raise unreadable from None
        self.epochs = list(header.epochs)
