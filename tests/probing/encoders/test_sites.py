"""Each site of each family, against a hook that shares no code with the product."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from probing.data.inputs import Spans
from probing.devices import arithmetic
from probing.encoders.encoder import NO_VECTOR
from probing.encoders.hf import models
from probing.errors import DimprobeError
from tests.support.embedding import POOL, assert_close, embed_with, encoder_for, reference_vectors, set_pace
from tests.support.models import random_sentences, save_tiny_model, save_tiny_tokenizer, word_vectors

GROUPED = {"num_key_value_heads": 1, "head_dim": 24}
# The block, then within it the activation (and the branch that it gates), and the heads' projection.
FAMILIES = {
    "bert": ({}, "encoder.layer.{}", ["intermediate"], "attention.output.dense"),
    "roberta": ({}, "encoder.layer.{}", ["intermediate"], "attention.output.dense"),
    "distilbert": ({"hidden_dim": 64}, "transformer.layer.{}", ["ffn.activation"], "attention.out_lin"),
    "gpt2": ({}, "h.{}", ["mlp.act"], "attn.c_proj"),
    "gpt_neox": ({}, "layers.{}", ["mlp.act"], "attention.dense"),
    "opt": ({"ffn_dim": 64}, "decoder.layers.{}", ["activation_fn"], "self_attn.out_proj"),
    **dict.fromkeys(
        ("llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"),
        (GROUPED, "layers.{}", ["mlp.act_fn", "mlp.up_proj"], "self_attn.o_proj"),
    ),
    "t5": ({"d_ff": 64, "d_kv": 8}, "block.{}", ["layer.1.DenseReluDense.act"], "layer.0.SelfAttention.o"),
}
TEXTS = random_sentences(25)


def hooked(folder, texts, tap, model=None):
    """(words, width), a text at a time. `tap` registers hooks, which append a state each; those are multiplied."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = model or transformers.AutoModel.from_pretrained(folder)
    model = model.get_encoder() if model.config.is_encoder_decoder else model
    seen, words = [], []
    tap(model, seen.append)
    for text in texts:
        encoded = tokenizer(text, is_split_into_words=True)
        with torch.no_grad():
            model(input_ids=torch.tensor([encoded["input_ids"]]), use_cache=False)
        states = np.prod([state.reshape(len(encoded["input_ids"]), -1).numpy() for state in seen], axis=0)
        words += [states[slice(*encoded.word_to_tokens(word))].mean(0) for word in range(len(text))]
        seen.clear()
    return np.array(words)


def outputs_of(*paths):
    def tap(model, keep):
        for path in paths:
            model.get_submodule(path).register_forward_hook(
                lambda _, __, out: keep((out[0] if isinstance(out, tuple) else out).clone())
            )

    return tap


def input_of(path):
    return lambda model, keep: model.get_submodule(path).register_forward_pre_hook(
        lambda _, given: keep(given[0])
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_each_site_is_what_a_hook_sees_whatever_the_batch(family, tmp_path, monkeypatch):
    options, block, neurons, heads = FAMILIES[family]
    folder = save_tiny_model(tmp_path / "model", family, **options)
    set_pace(monkeypatch, 100, 200, 180)
    for site, layers, tap in (
        ("residual", [1, 2], outputs_of),
        ("mlp", [1, 3], lambda block: outputs_of(*(f"{block}.{path}" for path in neurons))),
        ("attention", [2, 3], lambda block: input_of(f"{block}.{heads}")),
        (f"module:{block.format('*')}.{heads}", [1, 3], lambda block: outputs_of(f"{block}.{heads}")),
    ):
        together, alone = (
            embed_with(folder, texts, layers=layers, site=site) for texts in (TEXTS, TEXTS[:1])
        )
        for layer in layers:
            expected = hooked(folder, TEXTS, tap(block.format(layer - 1)))
            assert_close(word_vectors(together, layer), expected)
            assert_close(word_vectors(alone, layer), expected[: len(TEXTS[0])])


def test_layers_of_a_site_share_a_pass_that_ends_inside_the_last_block(tiny_bert, passes, monkeypatch):
    embed_with(tiny_bert, [["the"]], layers=[1, 2], site="mlp")  # A model's first use measures it.
    passes.clear()
    finished, forward = [], transformers.models.bert.modeling_bert.BertOutput.forward
    monkeypatch.setattr(
        transformers.models.bert.modeling_bert.BertOutput,
        "forward",
        lambda self, *given: (forward(self, *given), finished.append(given[0].shape[:2]))[0],
    )
    embed_with(tiny_bert, [["the", "cat"]], layers=[1, 2], site="mlp")
    assert (passes, finished.count((1, 4))) == ([([1, 2], (1, 4))], 1)


@pytest.mark.parametrize(
    ("site", "layer", "name"),
    [
        ("residual", 3, "L3.residual.30"),
        ("mlp", 3, "L3.mlp.30"),
        ("attention", 3, "L3.head1.6"),
        ("module:layers.*.mlp", 3, "layers.2.mlp.30"),
        ("module:model.layers.1.mlp.up_proj", 2, "model.layers.1.mlp.up_proj.30"),
        ("module:embed_tokens", 0, "embed_tokens.30"),
        ("module:norm", 3, "norm.30"),
    ],
)
def test_a_site_knows_its_layer_and_names_its_dimensions(site, layer, name, tmp_path):
    encoder = encoder_for(save_tiny_model(tmp_path / "model", "llama", **GROUPED))
    (found,) = encoder.sites("last", site)
    assert (found.layer, encoder.namer(found)(30)) == (layer, name)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (
            "mamba",
            {"site": "mlp"},
            r"does not know where a MambaModel keeps its mlp.*layers\.\*\.mixer\.out_proj",
        ),
        (
            "bert",
            {"site": "module:encoder.layer.7"},
            r"no module encoder\.layer\.7.*encoder\.layer\.\*\.output",
        ),
        ("bert", {"site": "module:encoder.layer.0.output", "layers": [2]}, "no layer 2. Its only layer is 1"),
        ("bert", {"site": "mlp", "layers": [0]}, "no layer 0. Its layers are 1 to 3"),
        ("bert", {"site": "module:pooler"}, "does not give one vector for each sub-token"),
    ],
)
def test_a_site_that_is_not_there_is_refused(family, options, message, tmp_path):
    with pytest.raises(DimprobeError, match=message):
        embed_with(save_tiny_model(tmp_path / "model", family), TEXTS, **options)


@pytest.mark.parametrize(("family", "blocks"), [("mamba", "layers"), ("rwkv", "blocks")])
def test_recurrent_models_count_layers_from_their_embedding(family, blocks, tmp_path):
    folder = save_tiny_model(tmp_path / "model", family, attention_hidden_size=32)
    vectors = embed_with(folder, TEXTS[:4], layers="all")
    for layer, path in enumerate(("embeddings", f"{blocks}.0", f"{blocks}.1")):
        assert_close(word_vectors(vectors, layer), hooked(folder, TEXTS[:4], outputs_of(path)))


@pytest.mark.parametrize("family", ["convbert", "fnet"])
def test_padding_never_reaches_a_vector(family, tmp_path, monkeypatch):
    set_pace(monkeypatch, 1000, 1000, 900)
    folder = save_tiny_model(tmp_path / "model", family, embedding_size=32, initializer_range=0.2)
    assert_close(word_vectors(embed_with(folder, TEXTS), 3), reference_vectors(folder, TEXTS)[3])


def test_padding_is_used_where_it_is_harmless(tiny_bert, passes, monkeypatch):
    set_pace(monkeypatch, 1000, 1000, 900)
    embed_with(tiny_bert, TEXTS)
    assert len(passes) == 1


TEXT_MODEL = {
    "vocab_size": 100,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "pad_token_id": 0,
    **GROUPED,
}
VISION = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "image_size": 28,
    "patch_size": 14,
}
COMPOSITES = {
    "t5gemma": (
        "AutoModelForSeq2SeqLM",
        "model.encoder",
        {"encoder": TEXT_MODEL, "decoder": TEXT_MODEL, "vocab_size": 100},
    ),
    "llama4": (
        "AutoModelForImageTextToText",
        "language_model.model",
        {
            "text_config": TEXT_MODEL | {"intermediate_size_mlp": 64, "num_local_experts": 2},
            "vision_config": VISION
            | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
        },
    ),
    "paligemma": (
        "AutoModelForImageTextToText",
        "model.language_model",
        {"text_config": TEXT_MODEL, "vision_config": VISION, "projection_dim": 32},
    ),
    "gemma3n_text": (
        "AutoModelForCausalLM",
        "model",
        TEXT_MODEL
        | {
            "vocab_size_per_layer_input": 100,
            "hidden_size_per_layer_input": 8,
            "num_kv_shared_layers": 0,
            "laurel_rank": 4,
            "activation_sparsity_pattern": [0.0] * 3,
        },
    ),
}


@pytest.mark.parametrize("family", COMPOSITES)
def test_the_text_model_of_a_composite_loads(family, tmp_path, monkeypatch):
    set_pace(monkeypatch, 1000, 1000, 900)
    head, path, options = COMPOSITES[family]
    whole = (
        getattr(transformers, head).from_config(transformers.AutoConfig.for_model(family, **options)).eval()
    )
    whole.save_pretrained(tmp_path / "model")
    save_tiny_tokenizer(tmp_path / "model")
    expected = hooked(tmp_path / "model", TEXTS, outputs_of("norm"), whole.get_submodule(path))
    vectors = embed_with(tmp_path / "model", TEXTS, layers=[1, 3])
    assert_close(word_vectors(vectors, 3), expected)
    assert word_vectors(vectors, 1).shape == expected.shape


def test_a_tokenizer_that_is_only_a_sentencepiece_file_loads(tmp_path):
    import sentencepiece

    folder = Path(save_tiny_model(tmp_path / "model", "deberta-v2"))
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with (folder / "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=map(" ".join, TEXTS),
            model_writer=file,
            vocab_size=40,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    assert word_vectors(embed_with(folder, TEXTS[:1]), 3).shape == (len(TEXTS[0]), 32)


@pytest.mark.parametrize(
    "key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"]
)
def test_a_models_files_never_choose_its_kernels(key, tmp_path):
    folder = Path(save_tiny_model(tmp_path / "model", "llama"))
    expected = reference_vectors(folder, TEXTS[:2])[3]
    config = json.loads((folder / "config.json").read_text())
    # Not a Hub name, so that a failure here reaches for nothing. transformers refuses it if it is ever passed on.
    (folder / "config.json").write_text(json.dumps(config | {key: "no such kernel"}))
    assert_close(word_vectors(embed_with(folder, TEXTS[:2]), 3), expected)


def test_float32_turns_tf32_off_in_cudnn_too():
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    before = [backend.fp32_precision for backend in backends]
    with arithmetic("float32", torch.device("cpu")):
        assert [backend.fp32_precision for backend in backends] == ["ieee"] * 3 != before
    assert [backend.fp32_precision for backend in backends] == before


def test_weights_and_vectors_each_have_a_type(tiny_bert):
    exact = word_vectors(embed_with(tiny_bert, TEXTS), 3)
    halved, stored = (
        word_vectors(embed_with(tiny_bert, TEXTS, **option), 3)
        for option in ({"precision": "bfloat16"}, {"vectors_type": "float16"})
    )
    assert 1e-4 < np.linalg.norm(halved - exact) / np.linalg.norm(exact) < 0.05
    assert (halved.dtype, stored.dtype) == (np.float32, np.float16)
    assert np.array_equal(stored, exact.astype(np.float16))


def test_what_float16_cannot_hold_is_refused(tmp_path):
    folder = save_tiny_model(tmp_path / "model", "llama")
    model = transformers.AutoModel.from_pretrained(folder)
    model.get_input_embeddings().weight.data.fill_(1e5)
    model.save_pretrained(folder)
    with pytest.raises(DimprobeError, match="which float16 cannot hold"):
        embed_with(folder, TEXTS, layers=[0], vectors_type="float16")


@pytest.mark.parametrize(("gigabytes", "spread"), [(5, False), (12, True)])
def test_a_model_is_spread_only_if_one_gpu_is_too_small(gigabytes, spread, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu=0: (10**10, 10**10))
    chosen = models.placement(gigabytes * 10**9, torch.device("cuda"))
    assert (chosen["device_map"] == "balanced", set(chosen.get("max_memory", ()))) == (
        spread,
        {0, 1} if spread else set(),
    )
    with pytest.raises(torch.OutOfMemoryError):
        models.placement(20 * 10**9, torch.device("cuda"))


@pytest.mark.parametrize("pooling", POOL)
def test_a_text_longer_than_the_model_pools_all_its_windows(tiny_bert, pooling):
    words = [["dog", "cat", "bird", "sees", "the"][n * n % 7 % 5] for n in range(150)]
    by_word = word_vectors(embed_with(tiny_bert, [words]), 3)
    texts = embed_with(
        tiny_bert, Spans.of_whole_texts(["cats", " ".join(words), " ", "dog"]), pooling=pooling
    )
    assert texts.row_of_span.tolist() == [0, 1, NO_VECTOR, 3]
    assert_close(word_vectors(texts, 3)[1], POOL[pooling](by_word))
