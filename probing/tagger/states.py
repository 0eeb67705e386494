"""A tagger's own hidden states, as vectors to probe."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from probing.devices import resolve_device
from probing.encoders.encoder import Embedding, resolve_layers
from probing.errors import DimprobeError
from probing.progress import Progress, no_progress
from probing.schema.probe_request import EmbeddingSettings
from probing.tagger.card import read_card
from probing.tagger.network.tagger import batches_in_order, load_tagger
from probing.tagger.network.word_vectors import LstmEncoder
from probing.tagger.vocabulary import Sentence


@torch.no_grad()
def embed_with_tagger(
    sentences: Sequence[Sequence[str]],
    folder: Path,
    settings: EmbeddingSettings,
    progress: Progress = no_progress,
) -> Embedding:
    """Layer 0 is the character BiLSTM's vector of a word, and layer n the output of word layer n."""
    card = read_card(folder, field="model")
    encoder = load_tagger(folder, resolve_device(settings.device), field="model").encoder
    if not isinstance(encoder, LstmEncoder):
        raise DimprobeError(
            f"This tagger has no hidden states of its own: it reads those of {card.design.encoder}. Probe "
            "that model instead.",
            field="model",
        )
    wanted = resolve_layers(settings.layers, list(range(card.design.lstm_layers + 1)), settings.model)
    words = sum(map(len, sentences))
    layers = {layer: np.empty((words, encoder.width), dtype=np.float32) for layer in wanted}
    start = 0
    for batch in batches_in_order([Sentence(forms) for forms in sentences], "embedding", progress):
        states = encoder.states(batch)
        for layer, vectors in layers.items():
            vectors[start : start + len(states[layer])] = states[layer].cpu().numpy()
        start += len(states[0])
    return Embedding(layers, np.arange(words), revision=card.weights_sha256)
