"""The GPU path against the CPU's. Needs no download and no treebank."""

import re

import numpy as np
import pytest
import torch

from probing.encoders import cache
from tests.support.embedding import assert_close, embed_with, layers_of, set_pace
from tests.support.models import random_sentences, save_tiny_model, word_vectors

pytestmark = pytest.mark.cuda


def all_layers(model, sentences, **settings):
    """The device is no part of the key, so each call starts from an empty cache."""
    cache.prune()
    embedding = embed_with(model, sentences, layers="all", **settings)
    return np.stack([word_vectors(embedding, layer) for layer in layers_of(embedding)]), embedding.notes


@pytest.mark.parametrize("pooling", ["mean", "first", "last"])
@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_cuda_agrees_with_the_cpu(model_type, pooling, tmp_path, monkeypatch):
    set_pace(monkeypatch, 2000, 512, 100, "cuda")
    model = save_tiny_model(tmp_path / "model", model_type)
    sentences = random_sentences(400, longest=60)  # Some need windows.
    on_cpu, on_gpu = (
        all_layers(model, sentences, pooling=pooling, device=device)[0] for device in ("cpu", "cuda")
    )
    assert_close(on_gpu, on_cpu)


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_a_faster_precision_reports_its_error_and_does_not_linger(precision, tmp_path):
    model = save_tiny_model(tmp_path / "model", hidden_size=256, intermediate_size=1024)
    sentences = random_sentences(200)
    before = torch.backends.cuda.matmul.fp32_precision
    fast, notes = all_layers(model, sentences, precision=precision, device="cuda")
    exact, _ = all_layers(model, sentences, device="cuda")

    error = np.linalg.norm(fast[3] - exact[3]) / np.linalg.norm(exact[3])
    assert 1e-6 < error < 0.05
    assert float(re.search(r"layer 3 .* error of (\S+),", notes[3])[1]) == pytest.approx(error, rel=0.5)
    assert torch.backends.cuda.matmul.fp32_precision == before


def test_the_batch_is_halved_when_the_gpu_really_runs_out(tmp_path):
    model = save_tiny_model(tmp_path / "model", intermediate_size=32_768)  # 4 GiB for a full batch.
    sentences = [sentence[:1] + ["dog"] * 30 for sentence in random_sentences(1000)]
    expected, _ = all_layers(model, sentences, device="cuda")

    torch.cuda.empty_cache()
    failures = torch.cuda.memory_stats()["num_ooms"]
    allowed = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        halved, _ = all_layers(model, sentences, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    assert_close(halved, expected)
