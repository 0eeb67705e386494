"""Training a tagger: epochs with early stopping and checkpoints, then the best model, calibrated and scored.

A checkpoint is one safetensors file with its JSON in the header, so that a single rename replaces all of it.
"""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from probing.devices import resolve_device
from probing.encoders.encoder import OpenEncoder
from probing.encoders.naming import anchored
from probing.errors import DimprobeError
from probing.io.disk import replacing
from probing.outcomes.tagger import TaggerOutcome
from probing.progress import Progress, no_progress
from probing.schema.fields import Record
from probing.schema.tagger_jobs import Epoch, TaggerDesign, TaggerSettings
from probing.tagger.card import Blueprint, Sentence, Vocabulary
from probing.tagger.evaluation import score_sentences
from probing.tagger.network import FrozenEncoder, Tagger, copy_weights, fit_calibration, save_tagger
from probing.tagger.training_data import TrainingData, load_training_data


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
        # The groups follow the order of the tagger's parameters, by which a checkpoint numbers them.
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
        """Resume from a checkpoint, if its inputs still have this `identity`."""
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


# Tables grow with the square of this. Finnish and Hungarian together have about 150.
MAX_VALUES = 1000
CHECKPOINT_FILE = "checkpoint.safetensors"


def train_tagger(
    settings: TaggerSettings,
    folder: Path,
    open_encoder: OpenEncoder,
    progress: Progress = no_progress,
    on_checkpoint: Callable[[], None] = lambda: None,
) -> TaggerOutcome:
    """Train into `folder`, carrying on from its checkpoint if it has one. The checkpoint goes at the end."""
    device = resolve_device(settings.device)
    data = load_training_data(settings, open_encoder, progress)
    checkpoint, notes = folder / CHECKPOINT_FILE, list(data.notes)
    digest, revision = data.digest(), data.frozen and data.frozen.revision
    identity = {"the treebanks' content": digest, "the encoder's content": revision}

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        tagger = new_tagger(settings, data).to(device)
        trainer = Trainer(tagger, settings.learning_rate, settings.table_learning_rate)
        if checkpoint.exists():
            trainer.restore(checkpoint, identity)
            notes.append(f"Training resumed after epoch {len(trainer.epochs)}.")
        while len(trainer.epochs) < settings.epochs and trainer.epochs_since_best < settings.patience:
            trainer.add(_next_epoch(trainer, data, settings, progress))
            trainer.save(checkpoint, identity)
            on_checkpoint()

    # A falling step size settles by the last epoch, so there it is no sign of having stopped early.
    if settings.schedule == "constant" and trainer.epochs_since_best < min(2, settings.patience):
        notes.append(
            f"Dev scores were still rising when training stopped. Set epochs above {settings.epochs}."
        )
    tagger.load_state_dict(trainer.best_weights)
    gold = [bundle for sentence in data.dev for bundle in sentence.bundles]
    predicted = tagger.predict(data.dev, data.target_language, progress)
    tagger.calibration = fit_calibration(predicted, gold, tagger.blueprint.vocabulary)
    outcome = TaggerOutcome(
        settings=settings,
        languages=tagger.blueprint.vocabulary.languages,
        data_hash=digest,
        encoder_revision=revision,
        sentences={name: len(part) for name, part in data.parts().items()},
        epochs=trainer.epochs,
        best_epoch=trainer.best.epoch,
        dev=score_sentences(tagger, data.dev, data.target_language, progress),
        test=score_sentences(tagger, data.test, data.target_language, progress) if data.test else None,
        notes=notes,
    )
    save_tagger(tagger, folder)
    checkpoint.unlink()
    return outcome


def new_tagger(settings: TaggerSettings, data: TrainingData) -> Tagger:
    design = settings.model_dump(include=set(TaggerDesign.model_fields))
    design["encoder"] = settings.encoder and anchored(settings.encoder)
    vocabulary = Vocabulary.of(data.by_language(upsample=1), with_affixes=bool(settings.hidden_width))
    if settings.architecture == "factor_graph" and sum(vocabulary.sizes) > MAX_VALUES:
        largest = max(vocabulary.categories, key=lambda category: len(vocabulary.categories[category]))
        raise DimprobeError(
            f"The treebanks have {sum(vocabulary.sizes):,} values, and a factor graph takes {MAX_VALUES:,}. "
            f"{largest} has the most, {len(vocabulary.categories[largest]):,}: move it from FEATS to MISC.",
            field="target",
        )
    torch.manual_seed(settings.seed)
    tagger = Tagger(Blueprint(design=TaggerDesign(**design), vocabulary=vocabulary, frozen=data.frozen))
    if isinstance(tagger.encoder, FrozenEncoder):
        tagger.encoder.standardise(data.source + data.target)
    return tagger


def shuffled_batches(
    sentences: Mapping[str, Sequence[Sentence]], batch_size: int, chance: random.Random
) -> list[tuple[str, list[Sentence]]]:
    """An epoch's batches. Each is in one language, and so needs one set of tables."""
    batches = []
    for language, group in sentences.items():
        mixed = chance.sample(group, len(group))
        batches += [
            (language, mixed[start : start + batch_size]) for start in range(0, len(mixed), batch_size)
        ]
    return chance.sample(batches, len(batches))


def _next_epoch(trainer: Trainer, data: TrainingData, settings: TaggerSettings, progress: Progress) -> Epoch:
    """Train for one epoch. It is seeded by its number, so resuming needs no random state."""
    start, number = time.perf_counter(), len(trainer.epochs) + 1
    chance = random.Random(f"{settings.seed} {number}")
    torch.manual_seed(chance.getrandbits(63))
    batches = shuffled_batches(data.by_language(settings.upsample), settings.batch_size, chance)
    trainer.tagger.train()
    losses = []
    for done, (language, sentences) in enumerate(batches):
        progress(f"training, epoch {number} of {settings.epochs}", done, len(batches))
        left = 1 - (number - 1 + done / len(batches)) / settings.epochs
        losses.append(trainer.step(language, sentences, left if settings.schedule == "linear" else 1))
        if not math.isfinite(losses[-1]):
            raise DimprobeError(
                f"Training diverged in epoch {number}. Set learning_rate below {settings.learning_rate}.",
                field="learning_rate",
            )
    dev = score_sentences(trainer.tagger, data.dev, data.target_language, progress)
    return Epoch(epoch=number, loss=fmean(losses), seconds=time.perf_counter() - start, dev=dev)
