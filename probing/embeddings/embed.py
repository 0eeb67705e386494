"""The one way in: sentences and settings to word vectors, from whichever source the settings name."""

from dataclasses import replace

from probing.devices import resolve_device
from probing.embeddings.checkpoint import find_checkpoint
from probing.embeddings.embedding import Embedding
from probing.embeddings.entry import Entry, Sentences
from probing.embeddings.sources import Source, parse_source
from probing.embeddings.writer import read_or_fill
from probing.progress import Progress, no_progress
from probing.settings import EmbeddingSettings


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
    return _embed_with_transformer(sentences, source, settings, progress, allow_pickle, untrained_seed)


def _embed_with_transformer(
    sentences: Sentences,
    source: Source,
    settings: EmbeddingSettings,
    progress: Progress,
    allow_pickle: bool,
    untrained_seed: int | None,
) -> Embedding:
    notes: tuple[str, ...] = ()
    if settings.precision == "tf32" and resolve_device(settings.device).type != "cuda":
        settings = settings.model_copy(update={"precision": "float32"})
        notes = ("A CPU has no tf32, so the model ran in float32.",)
    checkpoint = find_checkpoint(source, settings.revision)
    entry = Entry.of(
        sentences,
        checkpoint.revision,
        pooling=settings.pooling,
        precision=settings.precision,
        untrained_seed=untrained_seed,
    )

    def fill() -> None:
        from probing.embeddings.contextual import fill_from_transformer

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
    return replace(embedding, notes=embedding.notes + notes)
