"""The runner's shortcuts give what a plain hook gives, and are taken only where they can."""

import copy

import numpy as np
import pytest
import torch
import transformers

import probing
from probing.encoders.encoder import Site
from probing.encoders.hf import prefix_tree, products
from probing.encoders.hf.preprocessing import TokenCollator
from probing.encoders.hf.runner import Runner
from probing.operations.context import Context
from tests.probing.encoders.test_sites import FAMILIES, GROUPED
from tests.probing.encoders.test_transformer import ARCHITECTURES
from tests.support.embedding import embed_with
from tests.support.models import random_sentences, save_tiny_model, word_vectors

OTHERS = {
    "mistral": {**GROUPED, "sliding_window": 24},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]], "window_size": 8},
    "bloom": {},
    "mamba": {},
    "rwkv": {"attention_hidden_size": 32, "context_length": 64},
    "mixtral": {**GROUPED, "num_local_experts": 2},
}
MODELS = {name: shape for name, (shape, *_) in FAMILIES.items()} | ARCHITECTURES | OTHERS
SHARING = {
    "gpt_neo",
    "gpt2",
    "gpt_neox",
    "opt",
    "llama",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "mistral",
    "mixtral",
}
OPENINGS = [["the", "dog", "sees", "the", "cat"] * 3, ["the", "dog", "sees"], []]
# Some are longer than a sliding window, and some are another's beginning or its copy.
TEXTS = [OPENINGS[number % 3] + text for number, text in enumerate(random_sentences(45) * 2)] + OPENINGS[:2]


@pytest.fixture(autouse=True)
def onednn_for_every_layer(monkeypatch):
    monkeypatch.setattr(products, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(products, "onednn_is_faster", torch.backends.mkldnn.is_available)


@pytest.fixture
def trees(monkeypatch):
    """The number of nodes of each tree that is made for more than the check of a model."""
    made, tree_of = [], prefix_tree._tree_of

    def recorded(row):
        tree = tree_of(row)
        if tree.content.tokens[:2] != [5, 6]:
            made.append(tree.length)
        return tree

    monkeypatch.setattr(prefix_tree, "_tree_of", recorded)
    return made


@pytest.mark.parametrize("family", MODELS)
def test_every_family_gives_its_own_states_and_only_plain_causal_attention_shares_prefixes(
    family, tmp_path, trees
):
    folder = save_tiny_model(tmp_path, family, max_position_embeddings=128, **MODELS[family])
    vectors = word_vectors(embed_with(folder, TEXTS, layers=[3]), 3)
    model = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, expected = model.get_encoder() if model.config.is_encoder_decoder else model, []
    for text in TEXTS:
        encoded = tokenizer(text, is_split_into_words=True)
        with torch.no_grad():
            states = model(input_ids=torch.tensor([encoded["input_ids"]])).last_hidden_state[0]
        expected += [states[slice(*encoded.word_to_tokens(word))].mean(0) for word in range(len(text))]
    np.testing.assert_allclose(vectors, np.stack(expected), rtol=1e-4, atol=1e-5)
    assert bool(trees) == (family in SHARING)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "bert", "opt"])
@pytest.mark.parametrize("site", ["mlp", "residual", "attention"])
def test_last_token_pooling_gives_the_last_of_all_tokens_states(family, site, tmp_path):
    folder, texts = save_tiny_model(tmp_path, family, **MODELS[family]), list(map(" ".join, TEXTS))
    request = {"model": folder, "site": site, "pooling": "last", "quiet": True}
    narrowed = probing.activations(texts, layers=[2], **request).array
    # Layer 2 is computed in full where a deeper one is read.
    whole = probing.activations([*texts, "dogs"], layers=[2, 3], **request).array[:-1, : narrowed.shape[1]]
    np.testing.assert_allclose(narrowed, whole, rtol=1e-4, atol=1e-5)


def test_the_deepest_block_computes_only_the_positions_that_are_pooled(tmp_path):
    model = transformers.AutoModel.from_pretrained(save_tiny_model(tmp_path, "llama"))
    runner, rows = Runner(model, 3, TokenCollator()), []
    keywords = runner.collate([[5, 6, 7, 8, 9], [9, 8, 7, 6, 5]])
    runner.read(keywords, [Site(2)], lambda _, state: state, needed=torch.tensor([4, 9]))
    for block in model.layers[:2]:
        block.mlp.up_proj.forward = lambda inputs: (
            rows.append(inputs.numel() // 32) or inputs.repeat_interleave(2, -1)
        )
    runner.read(keywords, [Site(2)], lambda _, state: state, needed=torch.tensor([4, 9]))
    assert rows == [10, 2]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_onednn_gives_the_same_logits_and_gradients_with_no_second_copy_of_the_weights(family, tmp_path):
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        save_tiny_model(tmp_path, family, head="AutoModelForCausalLM")
    )
    fast = copy.deepcopy(plain)
    places = [weight.data_ptr() for weight in fast.parameters()]
    Runner(fast.base_model, 3, TokenCollator(), fast)
    assert [weight.data_ptr() for weight in fast.parameters()] == places
    fused = [module for module in fast.modules() if getattr(module, "gelu", None)]
    assert len(fused) == (3 if family == "gpt2" else 0)

    def logits_and_gradient(model):
        inputs = torch.randn(2, 9, 32, generator=torch.Generator().manual_seed(0)).requires_grad_()
        with torch.no_grad():
            logits = model(inputs_embeds=inputs).logits
        return logits, torch.autograd.grad(model(inputs_embeds=inputs).logits.square().sum(), inputs)[0]

    torch.testing.assert_close(logits_and_gradient(fast), logits_and_gradient(plain), rtol=1e-4, atol=1e-5)


def test_a_site_before_a_fused_activation_is_read_before_it(tmp_path):
    folder, texts = save_tiny_model(tmp_path, "gpt2"), list(map(" ".join, TEXTS))
    before, after = (
        probing.activations(texts, model=folder, site=site, layers=[2], pooling="first", quiet=True).array
        for site in ("module:h.*.mlp.c_fc", "mlp")
    )
    np.testing.assert_allclose(
        torch.nn.functional.gelu(torch.tensor(before), approximate="tanh"), after, atol=1e-6
    )


def test_a_model_in_memory_keeps_its_classes_and_its_weights(tmp_path, trees):
    folder = save_tiny_model(tmp_path, "gpt2")
    model = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def described():
        weights = [(weight.data_ptr(), weight.stride()) for weight in model.parameters()]
        return [(type(module), set(vars(module))) for module in model.modules()], weights

    before = described()
    probing.activations(list(map(" ".join, TEXTS)), model=model, tokenizer=tokenizer, quiet=True)
    assert trees
    assert described() == before


@pytest.mark.parametrize("family", MODELS)
def test_half_precision_halves_the_weights_and_its_error_is_measured(family, tmp_path):
    folder = save_tiny_model(tmp_path, family, **MODELS[family])
    read = probing.activations(
        list(map(" ".join, TEXTS)), model=folder, layers=[3], precision="bfloat16", quiet=True
    )
    (note,) = (note for note in read.notes if "relative error" in note)
    assert note.startswith("In bfloat16, layer 3")
    assert 1e-4 < float(note.partition("error of ")[2].partition(",")[0]) < 0.1


@pytest.mark.parametrize(("device", "expected"), [("cpu", "float32"), ("cuda", "bfloat16")])
def test_the_default_precision_is_the_checkpoints_own_only_on_a_gpu(device, expected, tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path, "llama", dtype="bfloat16")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    encoder = Context(device).open(folder, precision="auto")
    assert encoder.recorded()["precision"] == encoder.identity()["precision"] == expected
