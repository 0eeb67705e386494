"""Hugging Face models of many shapes, tiny and random."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.bert.modeling_bert import BertLayer

from probing.encoders.hf.runner import Runner
from probing.errors import DimprobeError
from tests.support.embedding import (
    assert_close,
    embed_with,
    is_sample,
    layers_of,
    reference_vectors,
    set_pace,
    too_long,
)
from tests.support.models import SENTENCES, random_sentences, save_tiny_model, word_vectors

ARCHITECTURES = {
    "albert": {"embedding_size": 16},
    "bart": {"encoder_layers": 3, "decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64},
    "deberta-v2": {},
    "distilbert": {"hidden_dim": 64},
    "electra": {"embedding_size": 16},
    "llama": {},
    "modernbert": {"cls_token_id": 2, "sep_token_id": 3},
    "opt": {"ffn_dim": 64},
}


@pytest.fixture
def folder(tmp_path):
    """A model that the test may damage."""
    return Path(save_tiny_model(tmp_path / "model"))


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_each_layer_alone_is_what_the_model_reports(model_type, tmp_path):
    model = save_tiny_model(tmp_path / "model", model_type, **ARCHITECTURES[model_type])
    sentences = random_sentences(40)
    for layer, expected in enumerate(reference_vectors(model, sentences)):
        assert_close(word_vectors(embed_with(model, sentences, layers=[layer]), layer), expected)


@pytest.fixture
def runners_used(monkeypatch):
    """On two threads, with many small batches."""
    threads, used, read = torch.get_num_threads(), set(), Runner.read
    set_pace(monkeypatch, 1000, 40, 16)
    monkeypatch.setattr(Runner, "read", lambda self, *rest: used.add(self) or read(self, *rest))
    torch.set_num_threads(2)
    yield used
    torch.set_num_threads(threads)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_batches_side_by_side_give_what_the_model_reports(model_type, tmp_path, runners_used):
    model = save_tiny_model(tmp_path / "model", model_type, **ARCHITECTURES[model_type])
    sentences = random_sentences(100)
    embedding = embed_with(model, sentences, layers="all")
    assert len(runners_used) > 1
    for layer, expected in enumerate(reference_vectors(model, sentences)):
        assert_close(word_vectors(embedding, layer), expected)


def test_a_failure_side_by_side_leaves_the_threads_as_they_were(tiny_bert, runners_used, monkeypatch):
    run_out_of_memory_above(3, monkeypatch)
    with pytest.raises(DimprobeError, match="too little free memory"):
        embed_with(tiny_bert, random_sentences(100))
    with ThreadPoolExecutor(1) as new:
        assert torch.get_num_threads() == new.submit(torch.get_num_threads).result() == 2


@pytest.mark.parametrize("pooling", ["mean", "first", "last", "max"])
def test_pooling(tiny_bert, pooling):
    embedding = embed_with(tiny_bert, SENTENCES, pooling=pooling)
    assert_close(word_vectors(embedding, 3), reference_vectors(tiny_bert, SENTENCES, pooling)[3])


def test_layers_share_one_pass_that_stops_at_the_deepest(tiny_bert, passes, monkeypatch):
    embed_with(tiny_bert, [["dog"]])
    passes.clear()
    blocks = []
    forward = BertLayer.forward
    monkeypatch.setattr(
        BertLayer,
        "forward",
        lambda self, *a, **k: blocks.append((self, a[0].shape[:2])) or forward(self, *a, **k),
    )

    embedding = embed_with(tiny_bert, [["the", "cat"]], layers=[2, 0, 2])

    assert list(layers_of(embedding)) == [0, 2]
    assert passes == [([0, 2], (1, 4))]
    assert len([block for block, shape in blocks if shape == (1, 4)]) == 2


def test_a_long_sentence_is_embedded_in_overlapping_windows(tiny_bert):
    long = [["dog", "cat", "bird", "sees", "the"][n * n % 7 % 5] for n in range(100)]
    vectors = word_vectors(embed_with(tiny_bert, [["see"], long, ["cats"]]), 3)

    # 62 words fit. The first window keeps all but its last 15; the second starts 15 before that.
    first, second, third, after = (
        reference_vectors(tiny_bert, [words])[3] for words in (long[:62], long[32:94], long[64:], ["cats"])
    )
    assert_close(vectors[1:], np.concatenate([first[:47], second[15:47], third[15:], after]))
    assert too_long([["see"], long], tiny_bert) == [1]


def test_overlong_and_unknown_words_are_counted(tiny_bert):
    assert embed_with(tiny_bert, [["the", "x" * 90, "dog", "ж"]]).notes == [
        "Words cut to the 62 sub-tokens that the model takes: 1.",
        "Words that the model reads as its unknown token: 1 of 4.",
    ]


def test_positions_that_start_after_the_padding_hold_fewer_tokens(tmp_path):
    model = save_tiny_model(tmp_path / "model", "roberta")
    sentences = [["dog"] * 61, ["dog"] * 62]
    assert too_long(sentences, model) == [1]
    assert len(layers_of(embed_with(model, sentences))[3]) == 123


def test_an_untrained_model_depends_on_its_seed_alone(tiny_bert, tmp_path):
    other_weights = save_tiny_model(tmp_path / "model", seed=5)
    state = torch.get_rng_state()
    first, same, other, trained = (
        word_vectors(embed_with(model, SENTENCES, untrained_seed=seed), 3)
        for model, seed in [(tiny_bert, 1), (other_weights, 1), (tiny_bert, 2), (tiny_bert, None)]
    )
    assert_close(first, same)
    assert np.abs(first - other).max() > 1
    assert np.abs(first - trained).max() > 1
    assert torch.equal(state, torch.get_rng_state())


def test_the_error_of_bfloat16_is_measured(tiny_bert):
    exact = word_vectors(embed_with(tiny_bert, SENTENCES), 3)
    fast = embed_with(tiny_bert, SENTENCES, precision="bfloat16")

    error = np.linalg.norm(word_vectors(fast, 3) - exact) / np.linalg.norm(exact)
    assert 0 < error < 0.05
    assert float(re.search(r"relative error of (\S+),", fast.notes[0])[1]) == pytest.approx(error, rel=0.1)
    assert embed_with(tiny_bert, SENTENCES, precision="bfloat16").notes == fast.notes


def run_out_of_memory_above(most_tokens, monkeypatch):
    failures = []
    read = Runner.read

    def limited(runner, keywords, *rest):
        if keywords["input_ids"].numel() > most_tokens and not is_sample(keywords):
            failures.append(keywords["input_ids"].numel())
            raise torch.OutOfMemoryError
        return read(runner, keywords, *rest)

    monkeypatch.setattr(Runner, "read", limited)
    return failures


def test_the_batch_is_halved_when_memory_runs_out_and_stays_halved(tiny_bert, monkeypatch):
    sentences = random_sentences(300, longest=3)
    failures = run_out_of_memory_above(60, monkeypatch)
    vectors = word_vectors(embed_with(tiny_bert, sentences), 3)
    assert 1 <= len(failures) <= 5
    assert_close(vectors, reference_vectors(tiny_bert, sentences)[3])


def test_running_out_of_memory_on_one_input_is_explained(tiny_bert, monkeypatch):
    run_out_of_memory_above(3, monkeypatch)
    with pytest.raises(DimprobeError, match="too little free memory for one input"):
        embed_with(tiny_bert, SENTENCES)


def test_a_wrong_layer_is_refused_with_those_there_are(tiny_bert):
    for _ in ("before anything is cached", "and after"):
        with pytest.raises(DimprobeError, match=r"no layer 4, 9\. Its layers are 0 to 3") as caught:
            embed_with(tiny_bert, SENTENCES, layers=[9, 1, 4])
        assert caught.value.field == "layers"
        embed_with(tiny_bert, SENTENCES)


def test_nan_is_refused_and_never_cached(folder):
    weights = load_file(folder / "model.safetensors")
    weights["embeddings.word_embeddings.weight"][9] = torch.nan  # "cats"
    save_file(weights, folder / "model.safetensors")
    for _ in range(2):
        with pytest.raises(
            DimprobeError, match="NaN or infinite value at layer 0 for the word 'cats' in sentence 2"
        ):
            embed_with(folder, SENTENCES, layers=[0])


def test_pickled_weights_load_only_when_allowed(folder):
    expected = reference_vectors(folder, SENTENCES)[3]
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()

    assert_close(word_vectors(embed_with(folder, SENTENCES, allow_pickle=True), 3), expected)
    with pytest.raises(DimprobeError, match="only pickled weights"):
        embed_with(folder, SENTENCES)


@pytest.mark.parametrize("shard", ["weights.bin", "../model.safetensors"])
def test_an_index_may_name_only_safetensors_beside_it(folder, shard):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(DimprobeError, match=r"not a \.safetensors file beside it"):
        embed_with(folder, SENTENCES)


def test_a_models_own_code_is_never_run(folder, capfd):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "homemade", "auto_map": classes}))
    with pytest.raises(DimprobeError, match="needs code of its own"):
        embed_with(folder, SENTENCES)
    assert not (folder / "ran").exists()
    assert capfd.readouterr().out == ""


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["encoder.layer.1.output.dense.weight"]
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "not a folder with a config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "Could not load"),
        (
            lambda folder: (folder / "config.json").write_text('{"model_type": "vit"}'),
            "Could not load .*image processor",
        ),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no PyTorch weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut"), "Could not load"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "no tokenizer files"),
        (drop_a_weight, "lacks 1 of the weights"),
    ],
)
def test_a_damaged_folder_gets_one_line(folder, damage, message):
    damage(folder)
    with pytest.raises(DimprobeError, match=message) as caught:
        embed_with(folder, SENTENCES)
    assert "\n" not in str(caught.value)


def test_loading_prints_nothing(tmp_path, capfd):
    model = save_tiny_model(tmp_path / "model", head="AutoModelForMaskedLM")
    capfd.readouterr()
    embed_with(model, SENTENCES)
    assert capfd.readouterr() == ("", "")
