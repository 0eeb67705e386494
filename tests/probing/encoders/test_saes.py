"""SAEs in each library's format. `references/make.py` made the files, and what each library gives for them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import probing
from probing.data.inputs import Spans
from probing.encoders.cache import cached_vectors
from probing.encoders.encoder import Site
from probing.encoders.hf.preprocessing import Batch, Piece, TokenCollator, Window
from probing.encoders.hf.runner import Runner
from probing.encoders.hf.streaming import FeaturePool
from probing.encoders.sae.dictionary import Dictionary
from probing.encoders.sae.files import read_saes
from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.operations.inputs import sites_of
from probing.operations.probe import resolve
from probing.schema.probe_request import ProbeSettings
from tests.support.embedding import POOL, assert_close, embed_with, encoder_for, largest_error
from tests.support.models import PYTHIA, random_sentences, save_tiny_model, word_vectors

HERE = Path(__file__).with_name("references")
EXPECTED = load_file(HERE / "saes.safetensors")
FOLDERS = [name.removesuffix(" features") for name in EXPECTED if name.endswith(" features")]
TEXTS = random_sentences(20)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(
        tmp_path_factory.mktemp("model"), "gpt_neox", hidden_size=16, initializer_range=0.5
    )


def read_sae(location, layers):
    (sae,) = read_saes(location, layers, joint=False)
    return sae


def dictionary_in(folder):
    return Dictionary(read_sae(str(HERE / folder), "last"), 16, torch.device("cpu"), True)


def edited(tmp_path, folder="saelens/standard", metadata=None, **changes):
    copy = shutil.copytree(HERE / folder, tmp_path / "sae")
    cfg = json.loads((copy / "cfg.json").read_text())
    cfg.get("metadata", {}).update(metadata or {})
    (copy / "cfg.json").write_text(json.dumps(cfg | changes))
    return copy


def states_of(folder, text, path):
    """(sub-tokens, width) at a module's output, without the special tokens."""
    model, seen = transformers.AutoModel.from_pretrained(folder).requires_grad_(False), []
    model.get_submodule(path).register_forward_hook(lambda _, __, output: seen.append(output[0]))
    model(transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")["input_ids"])
    return seen[0][1:-1]


@pytest.mark.parametrize("folder", FOLDERS)
def test_features_and_reconstruction_are_the_librarys(folder):
    dictionary, inputs = dictionary_in(folder), EXPECTED["inputs"]
    features = dictionary.encode(inputs)
    assert 0.05 < (EXPECTED[f"{folder} features"] > 0).float().mean() < 0.7
    torch.testing.assert_close(features.to_dense(), EXPECTED[f"{folder} features"], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        dictionary.decode(features, inputs), EXPECTED[f"{folder} reconstruction"], atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("folder", "layers", "place"),
    [
        ("saelens/topk", "last", ("residual", 2)),
        ("saelens/before-6", "last", ("residual", 2)),
        ("sparsify", [1], ("residual", 1)),
        ("sparsify/layers.2.mlp", "last", ("input:layers.2.mlp", 3)),
        ("gemma-scope-pt-res", "last", ("residual", 2)),
        ("gemma-scope-2/attn_out", "last", ("input:model.layers.1.self_attn.o_proj", 2)),
    ],
)
def test_an_sae_says_where_it_belongs(folder, layers, place):
    sae = read_sae(str(HERE / folder), layers)
    assert (sae.component, sae.layer) == place


@pytest.mark.parametrize("pooling", POOL)
def test_each_sub_token_is_encoded_before_pooling(model, pooling):
    texts = ["the giraffes see", "cats"]
    vectors = embed_with(model, Spans.of_whole_texts(texts), sae=HERE / "saelens/topk", pooling=pooling)
    expected = [
        POOL[pooling](
            dictionary_in("saelens/topk").encode(states_of(model, text, "layers.1")).to_dense().numpy()
        )
        for text in texts
    ]
    assert_close(word_vectors(vectors, 2), np.array(expected))
    (stored,) = vectors.at.values()
    assert (stored.format, stored.nnz) == ("csr", np.count_nonzero(expected))


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_features_pool_across_windows(model, pooling):
    words = [["dog", "cat", "bird", "sees", "the"][n * n % 7 % 5] for n in range(150)]
    by_word, whole = (
        word_vectors(embed_with(model, texts, sae=HERE / "saelens/topk", pooling=pooling), 2)
        for texts in ([words], Spans.of_whole_texts([" ".join(words)]))
    )
    assert_close(whole[0], POOL[pooling](by_word))


@pytest.mark.parametrize(
    ("hook", "layer", "path"),
    [
        ("blocks.2.hook_resid_post", 3, "layers.2"),  # Before the final norm.
        ("blocks.1.hook_resid_pre", 1, "layers.0"),
        ("blocks.0.hook_mlp_out", 1, "layers.0.mlp"),
        ("blocks.1.hook_attn_out", 2, "layers.1.attention.dense"),
    ],
)
@pytest.mark.parametrize("centred", [False, True])
def test_an_sae_reads_its_own_hook_as_it_was_trained(model, tmp_path, hook, layer, path, centred):
    sae = edited(
        tmp_path,
        metadata={"hook_name": hook, "model_from_pretrained_kwargs": {"center_writing_weights": centred}},
    )
    states, dictionary = states_of(model, "the dog sees cats", path), dictionary_in("saelens/standard")
    states = states - centred * states.mean(1, keepdim=True)
    features = dictionary.encode(states)
    vectors = embed_with(model, [["the", "dog", "sees", "cats"]], sae=sae)
    assert_close(word_vectors(vectors, layer), features.to_dense().numpy())
    error = (states - dictionary.decode(features, states)).square().sum() / (
        states - states.mean(0)
    ).square().sum()
    assert vectors.coverage.explained_variance == pytest.approx(1 - error.item(), rel=1e-3)


def test_long_texts_are_read_in_windows_of_the_saes_context(model, tmp_path):
    """The reference is the same model with that few positions, which rotary positions leave otherwise unchanged."""
    short = shutil.copytree(model, tmp_path / "short")
    cfg = json.loads((short / "config.json").read_text())
    (short / "config.json").write_text(json.dumps(cfg | {"max_position_embeddings": 8}))
    texts = [["the", "dog"], [["dog", "cat", "bird", "sees", "the"][n * n % 7 % 5] for n in range(30)]]
    whole, expected = (embed_with(each, texts, sae=HERE / "saelens/topk") for each in (model, short))
    windowed = embed_with(model, texts, sae=edited(tmp_path, "saelens/topk", {"context_size": 8}))
    assert_close(word_vectors(windowed, 2), word_vectors(expected, 2))
    assert largest_error(word_vectors(whole, 2), word_vectors(expected, 2)) > 0.1
    assert windowed.notes == [
        "Texts read in windows of the 8 sub-tokens that the SAE was trained on: 1 of 2."
    ]


@pytest.mark.parametrize(
    ("hook", "site"),
    [("hook_embed", Site(0, "module:hook_embed")), ("blocks.2.hook_resid_mid", Site(3, "residual_mid"))],
)
def test_sites_that_only_saes_ask_for_are_transformer_lenss(tmp_path, hook, site):
    sae = read_sae(str(edited(tmp_path, metadata={"hook_name": hook})), "last")
    encoder = encoder_for("openai-community/gpt2")
    assert sites_of(encoder, "last", None, [sae]) == [replace(site, sae=sae)]
    words = Spans.of_words([["The", "dogs", "near", "the", "house", "are"]])
    found = word_vectors(cached_vectors(encoder, words, [site]), site.layer)
    assert_close(found[:, ::16], load_file(HERE / "releases.safetensors")[hook].numpy(), 1e-3)


def test_an_edit_between_a_blocks_branches_stays_in_the_residual(tmp_path):
    stack = transformers.AutoModel.from_pretrained(save_tiny_model(tmp_path, "llama")).requires_grad_(False)
    stack.layers[1].mlp.down_proj.weight.zero_()
    runner = Runner(stack, 3, TokenCollator())
    with runner.editing({Site(2, "residual_mid"): torch.ones_like}):
        (after,) = runner.read(runner.collate([[7, 8, 9]]), [Site(2)], lambda _, state: state)
    torch.testing.assert_close(after, torch.ones_like(after))


@pytest.mark.parametrize(
    ("folder", "waits"), [("saelens/topk", 0), ("sparsify/layers.1", 0), ("saelens/jumprelu", 3)]
)
def test_pooling_waits_for_the_device_only_to_count_features(folder, waits):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
            # Indexing waits only for a mask.
            by_number = function is torch.ops.aten.index.Tensor and all(
                each.dtype != torch.bool for each in args[1]
            )
            if tags & set(function.tags) and not by_number:
                seen.append(function)
            return function(*args, **kwargs or {})

    dictionary, seen = dictionary_in(folder), []
    dictionary.block_rows, inputs = 4, EXPECTED["inputs"] + 100
    batch = Batch.of([Window(None, 12, [Piece(0, 0, 5, 5), Piece(1, 5, 12, 7)])])
    pool = FeaturePool(dictionary, "mean", 2)
    with Watching():
        rows = pool.pool(inputs[None], batch)
    assert len(seen) == waits
    pool.keep(rows.rows, batch)
    features = dictionary.encode(inputs)
    assert_close(
        pool.matrix().toarray(), np.stack([part.mean(0) for part in features.to_dense().split([5, 7])])
    )
    error = (
        (inputs - dictionary.decode(features, inputs)).square().sum() / inputs.var(0, correction=0).sum() / 12
    )
    assert pool.explained_variance() == pytest.approx(1 - error.item(), rel=1e-4)


def test_what_was_assumed_about_an_sae_is_a_warning(model):
    outcome = probing.run(
        "sample",
        model=model,
        sae=HERE / "saelens/before-6",
        attributes=["Number"],
        k=2,
        bootstrap=0,
        quiet=True,
    )
    assert any(warning.startswith("The SAE does not say whether") for warning in outcome.results[0].warnings)


def test_a_poor_reconstruction_is_warned_of_and_a_perfect_one_is_not(model, tmp_path):
    perfect, eye = edited(tmp_path), torch.eye(16)
    weights = {
        "W_enc": torch.cat([eye, -eye], 1),
        "W_dec": torch.cat([eye, -eye]),
        "b_enc": torch.zeros(32),
        "b_dec": torch.zeros(16),
    }
    save_file(weights, perfect / "sae_weights.safetensors")
    good, poor = (
        probing.run("sample", model=model, sae=sae, attributes=["Number"], k=3, bootstrap=0, quiet=True)
        for sae in (perfect, HERE / "saelens/topk")
    )
    (result,) = good.results
    assert result.sae.explained_variance == pytest.approx(1)
    assert ["reconstructs only" in repr(outcome) for outcome in (good, poor)] == [False, True]
    assert (result.site, result.width, result.dimension_names[0]) == (
        "residual",
        32,
        f"L2.sae.{result.dimensions[0]}",
    )

    features = word_vectors(embed_with(model, [["the", "dogs"]], sae=perfect), 2)
    loaded = probing.load(good.save(tmp_path / "out"))
    assert loaded.predict("the dogs").p_Plur[1] == pytest.approx(
        result.probe.predict_proba(features)[1, 0], abs=1e-4
    )
    save_file({name: 2 * weight for name, weight in weights.items()}, perfect / "sae_weights.safetensors")
    with pytest.raises(DimprobeError, match="has changed since"):
        loaded.predict("the dogs")


@pytest.mark.parametrize(
    ("changes", "request_", "message"),
    [
        ({}, {"layers": [1]}, "belongs to residual at layer 2. Leave out"),
        ({}, {"site": "mlp"}, "belongs to residual at layer 2. Leave out"),
        ({"metadata": {"hook_name": "blocks.7.hook_resid_post"}}, {}, "at layer 8, which .* lacks"),
        (
            {"metadata": {"hook_name": "blocks.1.mlp.hook_post"}},
            {},
            "takes 16 dimensions, and this site of the model has 64",
        ),
        ({"metadata": {"hook_name": "blocks.1.attn.hook_q"}}, {}, "reads blocks.1.attn.hook_q"),
        ({"normalize_activations": "expected_average_only_in"}, {}, "factor that is not in its folder"),
        ({"architecture": "temporal"}, {}, "is a temporal SAE"),
        ({"architecture": "gated"}, {}, "does not hold the weights of a gated SAE"),
        ({"architecture": "topk"}, {}, "configuration is missing or damaged"),
        ({"folder": "sparsify/layers.0"}, {}, "Give its site and its one layer"),
    ],
)
def test_a_mismatch_is_refused(model, tmp_path, changes, request_, message):
    with pytest.raises(DimprobeError, match=message):
        embed_with(model, TEXTS, sae=edited(tmp_path, **changes), **request_)


def test_a_folder_of_several_lists_them():
    with pytest.raises(DimprobeError, match=r"holds 3 SAEs.*layers\.0, layers\.1, layers\.2\.mlp"):
        read_sae(str(HERE / "sparsify"), "last")


def test_an_sae_of_another_model_is_refused_by_name():
    sae = replace(read_sae(str(HERE / "saelens/topk"), "last"), model="pythia-70m-deduped")
    for trained_on, probed in (
        ("gpt2-small", "openai-community/gpt2"),
        ("gemma-2-2b", "google/gemma-2-2b-it"),
    ):
        replace(sae, model=trained_on).check_model(probed)
    for probed in (PYTHIA, "openai-community/gpt2"):
        with pytest.raises(DimprobeError, match="was trained on pythia-70m-deduped, not on"):
            sae.check_model(probed)


def test_the_sae_decides_the_start_token(model, tmp_path):
    request = ProbeSettings(
        dataset="sample", model=model, sae=str(edited(tmp_path, metadata={"prepend_bos": False}))
    )
    assert not resolve(request, Context()).encoder.start_token
    with pytest.raises(DimprobeError, match="trained with a start token"):
        resolve(
            request.model_copy(update={"sae": str(HERE / "saelens/topk"), "start_token": False}), Context()
        )
