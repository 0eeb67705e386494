"""Helpers for the tests of `probing.embeddings`."""

import subprocess
import sys
import textwrap

import numpy as np

from probing.encoders.embed import embed
from probing.schema.probe_request import EmbeddingSettings

POOL = {"mean": lambda rows: rows.mean(0), "first": lambda rows: rows[0], "last": lambda rows: rows[-1]}


def embed_with(
    model, sentences, *, progress=lambda *_: None, allow_pickle=False, untrained_seed=None, **settings
):
    return embed(
        sentences,
        EmbeddingSettings(model=str(model), **{"device": "cpu"} | settings),
        progress=progress,
        allow_pickle=allow_pickle,
        untrained_seed=untrained_seed,
    )


def reference_vectors(name, sentences, pooling="mean"):
    """(layers, words, width) the slow way: each sentence as running text, aligned by character offsets."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=True)
    model = AutoModel.from_pretrained(name, local_files_only=True, dtype=torch.float32)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    words = []
    for sentence in sentences:
        text = "".join(f" {word}" for word in sentence)
        ends = np.cumsum([len(word) + 1 for word in sentence])
        encoded = tokenizer(text, return_offsets_mapping=True, return_special_tokens_mask=True)
        with torch.no_grad():
            output = model(input_ids=torch.tensor([encoded["input_ids"]]), output_hidden_states=True)
        states = torch.cat(output.hidden_states).transpose(0, 1).numpy()
        owner = np.searchsorted(ends, [start for start, _ in encoded["offset_mapping"]], side="right")
        owner[np.array(encoded["special_tokens_mask"], dtype=bool)] = -1
        words += [POOL[pooling](states[owner == word]) for word in range(len(sentence))]
    return np.stack(words, axis=1)


def assert_close(actual, expected, tolerance=1e-4):
    """Relative to each vector's length, since some models have dimensions in the thousands."""
    assert actual.shape == expected.shape
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < tolerance


def start_python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, **options)


def run_python(code, *arguments, **options):
    """What this code prints in a fresh interpreter."""
    with start_python(code, *arguments, **options) as process:
        printed = process.stdout.read()
    assert process.returncode == 0
    return printed
