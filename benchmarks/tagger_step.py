"""The share of a training step that belief propagation takes, at the authors' sizes.

Everything after the encoder counts as belief propagation: the unary layer, the messages, the beliefs and
their gradients. The number of rounds grows as the tables are learned. With no arguments this measures the
worst case, in which no sentence settles before the last round. `--tagger` measures the rounds that a
trained tagger takes: the Finnish → Hungarian one that `benchmarks.tagger --out` keeps.
"""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.harness import Row, best_time, print_rows, treebank
from probing.operations.context import Context
from probing.progress import no_progress
from probing.schema.tagger_jobs import TaggerSettings
from probing.tagger.factor_graph import MAX_ROUNDS, TOLERANCE
from probing.tagger.network import load_tagger
from probing.tagger.training import Trainer, new_tagger, shuffled_batches
from probing.tagger.training_data import load_training_data

BATCHES = {"cpu": 4, "cuda": 20}


def measure(trained: Path | None = None) -> list[Row]:
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    return [_measure_on(torch.device(device), trained) for device in devices]


def _measure_on(device: torch.device, trained: Path | None) -> Row:
    source, target = str(treebank("UD_Finnish")), str(treebank("UD_Hungarian"))
    # A tiny learning rate, so that repeated steps do the same work.
    settings = TaggerSettings(
        source=source, target=target, target_size=100, learning_rate=1e-9, preset="paper"
    )
    data = load_training_data(settings, Context().open, no_progress)
    tagger = load_tagger(trained, device) if trained else new_tagger(settings, data).to(device)
    tagger.train()
    trainer = Trainer(tagger, settings.learning_rate)
    batches = shuffled_batches(data.by_language(None), settings.batch_size, random.Random(0))
    batches = batches[: BATCHES[device.type]]
    encoded = [tagger.encoder(sentences).detach().requires_grad_() for _, sentences in batches]

    def steps() -> None:
        for batch in batches:
            trainer.step(*batch)

    def propagation() -> None:
        for words, (language, sentences) in zip(encoded, batches, strict=True):
            loss = tagger.head.loss(words, sentences, tagger.blueprint.vocabulary.languages.index(language))
            loss.backward()
            loss.item()  # Waits for the GPU.

    def milliseconds(work: Callable[[], None]) -> float:
        return 1000 * best_time(work) / len(batches)

    with patch("probing.tagger.factor_graph.TOLERANCE", TOLERANCE if trained else -1):
        step, part = milliseconds(steps), milliseconds(propagation)
    where = (
        torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    )
    return Row(
        f"Belief propagation in a tagger's step, {'trained' if trained else f'all {MAX_ROUNDS} rounds'}, {where}",
        "under 50%",
        f"{part / step:.0%} ({part:.1f} of {step:.1f} ms)",
        part < step / 2,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tagger", type=Path)
    print_rows(measure(parser.parse_args().tagger))
