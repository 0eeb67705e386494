"""One pass over the training sentences."""

import math
import random
from collections.abc import Mapping, Sequence
from statistics import fmean

import torch

from probing.errors import DimprobeError
from probing.progress import Progress
from probing.tagger.model import Tagger
from probing.tagger.settings import TaggerSettings
from probing.tagger.vocabulary import Sentence

Batch = tuple[str, Sequence[Sentence]]
"""A language, and sentences in it."""


def new_optimiser(tagger: Tagger, settings: TaggerSettings) -> torch.optim.Adam:
    return torch.optim.Adam(tagger.parameters(), lr=settings.learning_rate, fused=True)


def shuffled_batches(
    sentences: Mapping[str, Sequence[Sentence]], batch_size: int, chance: random.Random
) -> list[Batch]:
    """Each batch is in one language, and so needs one set of tables."""
    batches: list[Batch] = []
    for language, group in sentences.items():
        mixed = chance.sample(group, len(group))
        batches += [
            (language, mixed[start : start + batch_size]) for start in range(0, len(mixed), batch_size)
        ]
    return chance.sample(batches, len(batches))


def train_step(tagger: Tagger, optimiser: torch.optim.Adam, batch: Batch) -> float:
    language, sentences = batch
    optimiser.zero_grad()
    loss = tagger.loss(sentences, language)
    loss.backward()
    optimiser.step()
    return loss.item()


def train_epoch(
    tagger: Tagger,
    optimiser: torch.optim.Adam,
    sentences: Mapping[str, Sequence[Sentence]],
    settings: TaggerSettings,
    epoch: int,
    progress: Progress,
) -> float:
    """The mean loss. Chance depends only on the seed and `epoch`, so resuming needs no random state."""
    chance = random.Random(f"{settings.seed} {epoch}")
    torch.manual_seed(chance.getrandbits(63))
    batches = shuffled_batches(sentences, settings.batch_size, chance)
    tagger.train()
    losses = []
    for done, batch in enumerate(batches):
        progress(f"training, epoch {epoch} of {settings.epochs}", done, len(batches))
        losses.append(train_step(tagger, optimiser, batch))
        if not math.isfinite(losses[-1]):
            raise DimprobeError(
                f"Training diverged in epoch {epoch}. Set learning_rate below {settings.learning_rate}.",
                field="learning_rate",
            )
    return fmean(losses)
