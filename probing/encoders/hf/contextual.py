"""Computing a transformer's word vectors. Only a cache miss imports this, and so transformers."""

import random

import numpy as np
import torch

from probing.devices import resolve_device
from probing.encoders.cache.entry import Entry, Manifest
from probing.encoders.cache.filling import writing
from probing.encoders.encoder import NO_VECTOR, Sentences, resolve_layers
from probing.encoders.hf.checkpoint import Checkpoint
from probing.encoders.hf.models import load_architecture, load_network
from probing.encoders.hf.streaming import Stream
from probing.encoders.hf.subtokens import Pieces, WordTokenizer
from probing.progress import Progress
from probing.schema.probe_request import EmbeddingSettings

_PRECISION_SAMPLE_SENTENCES = 32


def fill_from_transformer(
    entry: Entry,
    sentences: Sentences,
    checkpoint: Checkpoint,
    settings: EmbeddingSettings,
    *,
    allow_pickle: bool,
    untrained_seed: int | None,
    progress: Progress,
) -> None:
    """Add the layers that the entry lacks, in one pass over the text."""
    device = resolve_device(settings.device)
    architecture = load_architecture(checkpoint)
    available = list(range(architecture.depth + 1))
    layers = entry.missing_layers(resolve_layers(settings.layers, available, settings.model))
    network = load_network(
        checkpoint, device, allow_pickle=allow_pickle, untrained_seed=untrained_seed, progress=progress
    )
    manifest = Manifest(
        model=settings.model if untrained_seed is None else f"{settings.model} (untrained)",
        revision=checkpoint.revision,
        words=sum(map(len, sentences)),
        available_layers=available,
        missing_reason="no sub-token",
    )
    stream = Stream(sentences, architecture.tokenizer, network, settings)
    shapes = {layer: (manifest.words, network.widths[layer]) for layer in layers}
    with writing(entry, manifest, shapes) as writer:
        stream.write_to(writer, progress)
        pieces = architecture.tokenizer.learn(sentences, stream.pieces)
        writer.manifest.notes = _tokenizer_notes(sentences, architecture.tokenizer, pieces)
        if settings.precision != "float32":
            writer.manifest.layer_notes |= _precision_notes(
                stream, len(sentences), layers, settings.precision
            )
        has_vector = np.fromiter((bool(pieces[form]) for sentence in sentences for form in sentence), bool)
        writer.finish(np.where(has_vector, np.arange(manifest.words), NO_VECTOR))


def _tokenizer_notes(sentences: Sentences, tokenizer: WordTokenizer, pieces: Pieces) -> list[str]:
    notes = []
    lengths = [len(pieces[form]) for sentence in sentences for form in sentence]
    if tokenizer.capacity and (cut := sum(length > tokenizer.capacity for length in lengths)):
        notes.append(f"Words cut to the {tokenizer.capacity} sub-tokens that the model takes: {cut:,}.")
    if unknown := sum(pieces[form] == [tokenizer.unknown] for sentence in sentences for form in sentence):
        notes.append(f"Words that the model reads as its unknown token: {unknown:,} of {len(lengths):,}.")
    return notes


def _precision_notes(stream: Stream, sentences: int, layers: list[int], precision: str) -> dict[int, str]:
    """How far each layer is from float32, on a seeded sample of the sentences."""
    sample = random.Random(0).sample(range(sentences), min(sentences, _PRECISION_SAMPLE_SENTENCES))
    if not (batches := stream.batches(sample)):
        return {}

    def embed_sample(arithmetic: str) -> list[torch.Tensor]:
        parts = [vectors for batch in batches for _, vectors in stream.run(batch, layers, arithmetic)]
        return [torch.cat(layer) for layer in zip(*parts, strict=True)]

    return {
        layer: f"In {precision}, layer {layer} differs from float32 by a relative error of "
        f"{float((fast - exact).norm() / exact.norm()):.1e}, measured on {len(exact):,} words."
        for layer, fast, exact in zip(layers, embed_sample(precision), embed_sample("float32"), strict=True)
    }
