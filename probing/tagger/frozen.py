"""Giving sentences the vectors of a frozen encoder, through the cache that probes use."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from probing.encoders.embed import embed
from probing.encoders.encoder import NO_VECTOR
from probing.encoders.naming import parse_source
from probing.errors import DimprobeError, blaming
from probing.progress import Progress
from probing.schema.fields import Device
from probing.schema.probe_request import EmbeddingSettings
from probing.schema.tagger_jobs import TaggerDesign
from probing.tagger.card import Blueprint, FrozenModel
from probing.tagger.vocabulary import Sentence


def add_vectors(
    sentences: Sequence[Sentence],
    design: TaggerDesign,
    device: Device,
    progress: Progress,
    allow_pickle: bool,
) -> tuple[list[Sentence], FrozenModel, list[str]]:
    """The sentences with vectors from `design.encoder`, what that model turned out to be, and notes."""
    assert design.encoder is not None
    layers = {} if design.encoder_layer is None else {"layers": [design.encoder_layer]}
    request = {"model": design.encoder, "revision": design.encoder_revision, "device": device, **layers}
    with (
        blaming("encoder", ("model",)),
        blaming("encoder_revision", ("revision",)),
        blaming("encoder_layer", ("layers",)),
    ):
        embedding = embed(
            [sentence.forms for sentence in sentences],
            EmbeddingSettings.model_validate(request),
            progress=progress,
            allow_pickle=allow_pickle,
        )
    ((layer, table),) = embedding.layers.items()
    notes = list(embedding.notes)
    if missing := np.count_nonzero(embedding.row_of_word == NO_VECTOR):
        notes.append(f"Words given the mean vector ({embedding.missing_reason}): {missing:,}.")
    rows = np.split(embedding.row_of_word, np.cumsum([len(sentence.forms) for sentence in sentences])[:-1])
    embedded = [
        replace(sentence, vectors=partial(_look_up, table, own))
        for sentence, own in zip(sentences, rows, strict=True)
    ]
    return embedded, FrozenModel(revision=embedding.revision, layer=layer, width=table.shape[1]), notes


def as_in_training(
    sentences: Sequence[Sentence],
    blueprint: Blueprint,
    device: Device,
    progress: Progress,
    allow_pickle: bool,
) -> tuple[Sequence[Sentence], list[str]]:
    """Sentences ready for a trained tagger, and notes. LSTMs need only the forms."""
    design, trained_on = blueprint.design, blueprint.frozen
    if trained_on is None or design.encoder is None:
        return sentences, []
    source = parse_source(design.encoder)
    if source.kind == "transformer" and source.path is None:
        # A branch may have moved since.
        design = design.model_copy(update={"encoder_revision": trained_on.revision})
    embedded, found, notes = add_vectors(sentences, design, device, progress, allow_pickle)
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
