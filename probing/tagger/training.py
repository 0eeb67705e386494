"""Treebanks → vocabulary → epochs with early stopping → the best model and its scores."""

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

import torch

from probing.devices import resolve_device
from probing.encoders.encoder import OpenEncoder
from probing.encoders.naming import anchored
from probing.errors import DimprobeError
from probing.progress import Progress, no_progress
from probing.schema.tagger_jobs import RESULT_FILE, Epoch, TaggerDesign, TaggerOutcome, TaggerSettings
from probing.tagger.card import CHECKPOINT_FILE, Blueprint
from probing.tagger.evaluation import score_sentences
from probing.tagger.network.tagger import Tagger, save_tagger
from probing.tagger.network.word_vectors import FrozenEncoder
from probing.tagger.training_data import TrainingData, load_training_data
from probing.tagger.training_state import TrainingState
from probing.tagger.vocabulary import Sentence, Vocabulary

# Tables grow with the square of this. Finnish and Hungarian together have about 150.
MAX_VALUES = 1000
# A resumed run may train for longer, on another device, and find its inputs in another place.
_FREE_ON_RESUME = {"epochs", "patience", "device", "source", "target", "encoder"}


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
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint, notes = folder / CHECKPOINT_FILE, list(data.notes)
    digest, revision = data.digest(), data.frozen and data.frozen.revision
    identity = settings.model_dump(exclude=_FREE_ON_RESUME)
    identity |= {"the treebanks' content": digest, "the encoder's content": revision}

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        tagger = new_tagger(settings, data).to(device)
        state = TrainingState(identity, tagger, new_optimiser(tagger, settings))
        if checkpoint.exists():
            state.restore(checkpoint)
            notes.append(f"Training resumed after epoch {len(state.epochs)}.")
        while len(state.epochs) < settings.epochs and state.epochs_since_best < settings.patience:
            state.add(_next_epoch(state, data, settings, progress))
            state.save(checkpoint)
            on_checkpoint()

    tagger.load_state_dict(state.best_weights)
    outcome = TaggerOutcome(
        settings=settings,
        languages=tagger.blueprint.vocabulary.languages,
        data_hash=digest,
        encoder_revision=revision,
        sentences={name: len(part) for name, part in data.parts().items()},
        epochs=state.epochs,
        best_epoch=state.best.epoch,
        dev=state.best.dev,
        test=score_sentences(tagger, data.test, data.target_language, progress) if data.test else None,
        notes=notes,
    )
    save_tagger(tagger, folder)
    (folder / RESULT_FILE).write_text(outcome.model_dump_json(indent=1), encoding="utf-8")
    checkpoint.unlink()
    return outcome


def new_tagger(settings: TaggerSettings, data: TrainingData) -> Tagger:
    design = settings.model_dump(include=set(TaggerDesign.model_fields))
    design["encoder"] = settings.encoder and anchored(settings.encoder)
    vocabulary = Vocabulary.of(data.by_language(upsample=1))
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
        tagger.encoder.calibrate(data.source + data.target)
    return tagger


def _next_epoch(
    state: TrainingState, data: TrainingData, settings: TaggerSettings, progress: Progress
) -> Epoch:
    start, number = time.perf_counter(), len(state.epochs) + 1
    sentences = data.by_language(settings.upsample)
    loss = train_epoch(state.tagger, state.optimiser, sentences, settings, number, progress)
    dev = score_sentences(state.tagger, data.dev, data.target_language, progress)
    return Epoch(epoch=number, loss=loss, seconds=time.perf_counter() - start, dev=dev)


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
