"""What is loaded of a large model, and what a user is told before waiting for it."""

from types import SimpleNamespace

import psutil
import pytest
import transformers

from probing.encoders.hf import models
from tests.support.embedding import assert_close, embed_with, reference_vectors
from tests.support.models import SENTENCES, save_tiny_model, word_vectors

SHAPES = {
    "bert": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "llama": {"num_key_value_heads": 2},
    "gemma2": {"num_key_value_heads": 2, "head_dim": 16},
}


def loaded_blocks():
    (network,) = models._last_model.values()
    return network.depth


@pytest.mark.parametrize("kind", SHAPES)
def test_a_low_layer_loads_only_the_blocks_that_it_needs(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_WORTH_CUTTING", 0)
    model = save_tiny_model(tmp_path, kind, num_hidden_layers=6, **SHAPES[kind])
    expected = reference_vectors(model, SENTENCES)

    for layer, blocks in ((2, 3), (1, 3), (3, 6), (6, 6)):
        assert_close(word_vectors(embed_with(model, SENTENCES, layers=[layer]), layer), expected[layer])
        assert loaded_blocks() == blocks


@pytest.mark.parametrize(("memory", "warned"), [(10**4, True), (10**9, False)])
def test_a_model_that_will_not_fit_is_warned_of(tmp_path, monkeypatch, caplog, memory, warned):
    model, usual = save_tiny_model(tmp_path, seed=memory), psutil.virtual_memory()
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(**usual._asdict() | {"total": memory})
    )
    embed_with(model, SENTENCES)
    assert ("Use precision 'bfloat16', which halves that" in caplog.text) == warned


def test_no_kernel_is_fetched_from_the_hub(tmp_path, monkeypatch):
    asked, load = [], transformers.PreTrainedModel.from_pretrained.__func__

    def recorded(kind, *arguments, **options):
        asked.append(options.get("use_kernels"))
        return load(kind, *arguments, **options)

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(recorded))
    embed_with(save_tiny_model(tmp_path, seed=917), [["the", "dog"]])
    assert asked == [False]
