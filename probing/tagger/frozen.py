"""Giving sentences the vectors of a frozen encoder, through the cache that probes use."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from probing.data.inputs import Spans
from probing.encoders.cache.filling import cached_vectors
from probing.encoders.encoder import NO_VECTOR, OpenEncoder
from probing.encoders.naming import parse_source
from probing.errors import DimprobeError, blaming
from probing.progress import Progress
from probing.schema.tagger_jobs import TaggerDesign
from probing.tagger.card import Blueprint, FrozenModel
from probing.tagger.vocabulary import Sentence


def add_vectors(
    sentences: Sequence[Sentence],
    design: TaggerDesign,
    open_encoder: OpenEncoder,
    progress: Progress,
    start_token: bool = True,
) -> tuple[list[Sentence], FrozenModel, list[str]]:
    """The sentences with vectors from `design.encoder`, what that model turned out to be, and notes."""
    assert design.encoder is not None
    spans = Spans.of_words(sentence.forms for sentence in sentences)
    with (
        blaming("encoder", ("model",)),
        blaming("encoder_revision", ("revision",)),
        blaming("encoder_layer", ("layers",)),
    ):
        encoder = open_encoder(design.encoder, design.encoder_revision, start_token=start_token)
        (site,) = encoder.sites("last" if design.encoder_layer is None else [design.encoder_layer])
        vectors = cached_vectors(encoder, spans, [site], progress)
    table, notes = vectors.at[site], vectors.notes
    if missing := np.count_nonzero(vectors.row_of_span == NO_VECTOR):
        notes.append(f"Words given the mean vector ({vectors.coverage.missing_reason}): {missing:,}.")
    embedded = [
        replace(sentence, vectors=partial(_look_up, table, rows))
        for sentence, rows in zip(sentences, np.split(vectors.row_of_span, spans.starts[1:-1]), strict=True)
    ]
    return (
        embedded,
        FrozenModel(
            revision=encoder.revision, layer=site.layer, width=table.shape[1], start_token=start_token
        ),
        notes,
    )


def as_in_training(
    sentences: Sequence[Sentence], blueprint: Blueprint, open_encoder: OpenEncoder, progress: Progress
) -> tuple[Sequence[Sentence], list[str]]:
    """Sentences ready for a trained tagger, and notes. LSTMs need only the forms."""
    design, trained_on = blueprint.design, blueprint.frozen
    if trained_on is None or design.encoder is None:
        return sentences, []
    if parse_source(design.encoder).on_hub:
        # A branch may have moved since.
        design = design.model_copy(update={"encoder_revision": trained_on.revision})
    embedded, found, notes = add_vectors(sentences, design, open_encoder, progress, trained_on.start_token)
    if found != trained_on:
        raise DimprobeError(
            f"The tagger's encoder, {design.encoder}, has changed since training (revision "
            f"{found.revision[:12]}, not {trained_on.revision[:12]}). Restore it, or train the tagger again."
        )
    return embedded, notes


def _look_up(table: NDArray[np.floating], rows: NDArray[np.int64]) -> NDArray[np.float32]:
    vectors = np.full((len(rows), table.shape[1]), np.nan, dtype=np.float32)
    vectors[rows != NO_VECTOR] = table[rows[rows != NO_VECTOR]]
    return vectors
