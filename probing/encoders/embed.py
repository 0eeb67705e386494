"""The one way in: sentences and settings to word vectors, from whichever source the settings name."""

from dataclasses import replace
from pathlib import Path

from probing.devices import resolve_device
from probing.encoders import fasttext_model, word_list
from probing.encoders.arrays import embed_from_array
from probing.encoders.cache.entry import Entry
from probing.encoders.cache.filling import read_or_fill
from probing.encoders.encoder import Embedding, Sentences, file_errors_explained, resolve_layers
from probing.encoders.hf.checkpoint import find_checkpoint
from probing.encoders.naming import CHOICES, Source, parse_source
from probing.encoders.neurox import embed_from_neurox
from probing.encoders.static import embed_static
from probing.errors import DimprobeError
from probing.progress import Progress, no_progress
from probing.schema.probe_request import EmbeddingSettings


def embed(
    sentences: Sentences,
    settings: EmbeddingSettings,
    *,
    progress: Progress = no_progress,
    allow_pickle: bool = False,
    untrained_seed: int | None = None,
) -> Embedding:
    """Vectors for every word of these sentences, from the cache where it has them.

    Long sentences are always embedded in windows, so that one entry serves every request; `too_long` says
    which to drop. `untrained_seed` replaces a transformer's weights with random ones.
    """
    source = parse_source(settings.model)
    _check_request(sentences, source, settings, untrained_seed)
    with file_errors_explained(settings.model):
        if source.kind == "transformer":
            return _embed_with_transformer(
                sentences, source, settings, progress, allow_pickle, untrained_seed
            )
        embedding = _embed_without_transformer(sentences, source, settings, progress)
    if settings.pooling != "mean" or settings.precision != "float32":
        return _with_note(embedding, f"Pooling and precision do not apply to {settings.model}.")
    return embedding


def _check_request(
    sentences: Sentences, source: Source, settings: EmbeddingSettings, untrained_seed: int | None
) -> None:
    if not any(sentences):
        raise DimprobeError("There are no words to embed. Check the treebank.", field="treebank")
    if untrained_seed is not None and source.kind != "transformer":
        raise DimprobeError(
            f"Only a Hugging Face model has an untrained counterpart, and {settings.model} is not one. Use the "
            "control 'random_labels'.",
            field="controls",
        )
    if settings.revision is not None and (source.kind != "transformer" or source.path is not None):
        raise DimprobeError(
            f"Only a model on the Hugging Face Hub has revisions. Leave it out for {settings.model}.",
            field="revision",
        )


def _embed_with_transformer(
    sentences: Sentences,
    source: Source,
    settings: EmbeddingSettings,
    progress: Progress,
    allow_pickle: bool,
    untrained_seed: int | None,
) -> Embedding:
    lacks_tf32 = settings.precision == "tf32" and resolve_device(settings.device).type != "cuda"
    if lacks_tf32:
        settings = settings.model_copy(update={"precision": "float32"})
    checkpoint = find_checkpoint(source, settings.revision)
    if not checkpoint.from_hub and untrained_seed is None:
        checkpoint.fetch_weights(allow_pickle, progress)  # Refuse a pickle whatever the cache holds.
    entry = Entry.of(
        sentences,
        checkpoint.revision,
        pooling=settings.pooling,
        precision=settings.precision,
        untrained_seed=untrained_seed,
    )

    def fill() -> None:
        from probing.encoders.hf.contextual import fill_from_transformer

        fill_from_transformer(
            entry,
            sentences,
            checkpoint,
            settings,
            allow_pickle=allow_pickle,
            untrained_seed=untrained_seed,
            progress=progress,
        )

    embedding = read_or_fill(entry, settings.layers, settings.model, fill, progress)
    return (
        _with_note(embedding, "A CPU has no tf32, so the model ran in float32.") if lacks_tf32 else embedding
    )


def _embed_without_transformer(
    sentences: Sentences, source: Source, settings: EmbeddingSettings, progress: Progress
) -> Embedding:
    if source.kind == "tagger":
        from probing.tagger.states import embed_with_tagger

        return embed_with_tagger(sentences, source.path or Path(), settings, progress)
    if source.kind in ("fasttext", "word_list"):
        resolve_layers(settings.layers, [0], settings.model)  # Before gigabytes are fetched.
    path = source.path or fasttext_model.fetch_official(source.name, progress)
    if not path.is_file():
        raise DimprobeError(f"There is no file {path}. {CHOICES}", field="model")
    if source.kind == "array":
        return embed_from_array(sentences, path, settings, progress)
    if source.kind == "neurox":
        return embed_from_neurox(sentences, path, settings, progress)
    look_up = fasttext_model.look_up if source.kind == "fasttext" else word_list.look_up
    return embed_static(sentences, path, look_up, settings, progress)


def _with_note(embedding: Embedding, note: str) -> Embedding:
    return replace(embedding, notes=(*embedding.notes, note))
