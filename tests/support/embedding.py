"""Helpers for the tests of `probing.encoders`."""

import subprocess
import sys
import textwrap

import numpy as np

from probing.data.inputs import Spans
from probing.encoders.cache import cached_vectors
from probing.encoders.sae.files import read_saes
from probing.operations.context import Context
from probing.operations.inputs import sites_of
from probing.progress import no_progress

POOL = {
    "mean": lambda rows: rows.mean(0),
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
    "max": lambda rows: rows.max(0),
}


def encoder_for(
    model, *, progress=no_progress, allow_pickle=False, untrained_seed=None, device="cpu", **recipe
):
    encoder = Context(device, allow_pickle, progress).open(str(model), **recipe)
    return encoder if untrained_seed is None else encoder.untrained(untrained_seed)


def embed_with(model, texts, *, layers="last", site=None, sae=None, progress=no_progress, **options):
    """`texts` are spans, or lists of words."""
    encoder = encoder_for(model, progress=progress, **options)
    sites = sites_of(encoder, layers, site, read_saes(str(sae), layers, joint=False) if sae else [])
    return cached_vectors(
        encoder, texts if isinstance(texts, Spans) else Spans.of_words(texts), sites, progress
    )


def too_long(sentences, model):
    return encoder_for(model).too_long(Spans.of_words(sentences))


def layers_of(vectors):
    return {site.layer: array for site, array in vectors.at.items()}


def reference_vectors(name, sentences, pooling="mean", start=None, dtype="float32"):
    """(layers, words, width) the slow way: each sentence as running text, aligned by character offsets.

    `start` is a token to put first.
    """
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=True)
    model = AutoModel.from_pretrained(name, local_files_only=True, dtype=dtype)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    words, opening = [], [] if start is None else [start]
    for sentence in sentences:
        text = "".join(f" {word}" for word in sentence)
        ends = np.cumsum([len(word) + 1 for word in sentence])
        encoded = tokenizer(text, return_offsets_mapping=True, return_special_tokens_mask=True)
        with torch.no_grad():
            output = model(
                input_ids=torch.tensor([opening + encoded["input_ids"]]), output_hidden_states=True
            )
        states = torch.cat(output.hidden_states).transpose(0, 1).numpy()[len(opening) :]
        owner = np.searchsorted(ends, [start for start, _ in encoded["offset_mapping"]], side="right")
        owner[np.array(encoded["special_tokens_mask"], dtype=bool)] = -1
        words += [POOL[pooling](states[owner == word]) for word in range(len(sentence))]
    return np.stack(words, axis=1)


def assert_close(actual, expected, tolerance=1e-4):
    """Relative to each vector's length, since some models have dimensions in the thousands."""
    assert actual.shape == expected.shape
    assert largest_error(actual, expected) < tolerance


def largest_error(actual, expected):
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()


def start_python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, **options)


def run_python(code, *arguments, **options):
    """What this code prints in a fresh interpreter."""
    with start_python(code, *arguments, **options) as process:
        printed = process.stdout.read()
    assert process.returncode == 0
    return printed


def is_sample(keywords):
    """Whether this is a fixed input with which a model is examined, and not a batch of text."""
    return keywords["input_ids"][0, :2].tolist() in ([5, 6], [5, 12], [13, 6])


def set_pace(monkeypatch, chunk_words, batch_tokens, max_padding, hardware="cpu"):
    """Make a small text take several chunks and batches."""
    from probing.encoders.hf import (  # Some tests check that this module loads no transformers.
        runner,
        streaming,
    )

    monkeypatch.setitem(streaming._CHUNK_WORDS, hardware, chunk_words)
    monkeypatch.setitem(runner._BATCH_TOKENS, hardware, batch_tokens)
    monkeypatch.setitem(runner._MAX_PADDING, hardware, max_padding)
