"""Published SAEs, on stand-ins. `references/make_releases.py` made those, and what each release's loader gives."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from probing.encoders.sae.dictionary import Dictionary
from probing.encoders.sae.files import read_saes
from probing.errors import DimprobeError
from probing.operations.inputs import sites_of
from tests.support.embedding import encoder_for
from tests.support.models import save_tiny_model

HERE = Path(__file__).with_name("references")
INPUTS = load_file(HERE / "saes.safetensors")["inputs"]
EXPECTED = load_file(HERE / "releases.safetensors")
RELEASES = [name.removesuffix(" features") for name in EXPECTED if name.endswith(" features")]
JB = "releases/GPT2-Small-SAEs-Reformatted/blocks.1.hook_resid_pre"
MISTRAL = "releases/Mistral-7B-Residual-Stream-SAEs/mistral_7b_layer_8"
PYTHIA = "releases/pythia-70m-deduped__res-sm_processed/1-res-sm"
OPENAI = "releases/GPT2-Small-OAI-v5-32k-resid-mid-SAEs/v5_32k_layer_1"
LLAMA = "releases/Llama3_1-8B-Base-LXR-8x/Llama3_1-8B-Base-L15R-8x"
DISTILLED = "releases/Llama-Scope-R1-Distill/800M-Slimpajama-0-OpenR1-Math-220k/L15R"
QWEN = "releases/SAE-Res-Qwen3-1.7B-Base-W32K-L0_50"
TRANSCODER = "releases/skip-transcoder/layers.1.mlp"
BENCH = "releases/saebench/BatchTopKSAE"


def read(location):
    (sae,) = read_saes(str(HERE / location), "last", joint=False)
    return sae


def load(location, has_layer_norm=True):
    return Dictionary(read(location), 16, torch.device("cpu"), has_layer_norm)


def copied(release, to, **changes):
    copy = shutil.copytree(HERE / release, to)
    for file in copy.glob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return copy


@pytest.mark.parametrize("release", RELEASES)
def test_features_and_reconstruction_are_the_loaders(release):
    dictionary = load(release, has_layer_norm=release not in (MISTRAL, OPENAI))
    inputs, expected = dictionary.prepared(INPUTS), EXPECTED[f"{release} features"]
    assert 0.05 < (expected > 0).float().mean() < 0.7
    features = dictionary.encode(inputs)
    torch.testing.assert_close(features.to_dense(), expected, atol=1e-4, rtol=1e-4)
    assert dictionary.sae.doubts == ()
    assert dictionary.sae.reconstructs == (release != TRANSCODER)
    if release != TRANSCODER:
        reconstruction = EXPECTED[f"{release} reconstruction"]
        torch.testing.assert_close(dictionary.decode(features, inputs), reconstruction, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("release", "expected"),
    [
        (JB, ("residual", 1, "gpt2-small", 128)),
        (OPENAI, ("residual_mid", 2, "gpt2-small", 64)),
        (TRANSCODER, ("input:layers.1.mlp", 2, None, None)),
        ("releases/gemma-scope-2b-pt-res", ("residual", 0, None, 1024)),
        (BENCH, ("residual", 2, "EleutherAI/pythia-70m-deduped", 128)),
        (f"{QWEN}/layer1.sae.pt", ("residual", 2, "Qwen/Qwen3-1.7B-Base", None)),
        (LLAMA, ("residual", 16, "Llama-3.1-8B", 1024)),
        (DISTILLED, ("residual", 16, "DeepSeek-R1-Distill-Llama-8B", 1024)),
    ],
)
def test_a_release_says_where_it_belongs(release, expected):
    sae = read(release)
    assert (sae.component, sae.layer, sae.model, sae.context_size) == expected


@pytest.mark.parametrize(
    ("folder", "changes", "revision"),
    [
        ("saelens/topk", {}, "67467440f63b"),
        ("saelens/topk", {"context_size": 8, "neuronpedia_id": "gpt2-small/6-res-jb"}, "67467440f63b"),
        ("gemma-scope-2/attn_out/layer_1_width_32", {"model_name": "google/gemma-3-1b-pt"}, "e09fe36dbe5c"),
        ("gemma-scope-pt-res/layer_1/width_32", {}, "f314d85c69ba"),
        ("sparsify/layers.2.mlp", {}, "9fdf27289f9b"),
        (JB, {}, "83c01e59e175"),
        (PYTHIA, {"model_name": "gemma-2b"}, "f15bb192302f"),
        (OPENAI, {"hook_name": "blocks.1.hook_resid_post"}, "88a14a34a5cd"),
    ],
)
def test_an_sae_that_was_read_rightly_keeps_the_revision_that_stored_results_have(
    tmp_path, folder, changes, revision
):
    assert read(copied(folder, tmp_path / folder, **changes)).revision[:12] == revision


@pytest.mark.parametrize(
    ("release", "revision"),
    [(MISTRAL, "9ffdaff92993"), (PYTHIA, "92b7b966cb1e"), (TRANSCODER, "d28abac0c169")],
)
def test_one_that_was_misread_no_longer_matches_its_results_or_cached_features(release, revision):
    assert read(release).revision[:12] != revision


def test_a_renamed_copy_is_recognised_or_doubted(tmp_path):
    assert read(copied(JB, tmp_path / "a")).revision == read(JB).revision
    doubted = {
        "constant_norm_rescale": copied(MISTRAL, tmp_path / "b"),
        "center_writing_weights": copied(PYTHIA, tmp_path / "c"),
        "fold_value_biases": copied(PYTHIA, tmp_path / "d", hook_name="blocks.1.attn.hook_z"),
        "transcoder": copied(TRANSCODER, tmp_path / "layers.1.mlp", skip_connection=False),
    }
    for remedy, copy in doubted.items():
        (doubt,) = read(copy).doubts
        assert remedy in doubt


@pytest.mark.parametrize(
    ("release", "changes", "message"),
    [
        (
            JB,
            {
                "hook_point": "blocks.1.attn.hook_z",
                "model_from_pretrained_kwargs": {"fold_value_biases": True},
            },
            "trained with fold_value_biases",
        ),
        (JB, {"context_size": "long"}, "the context size is 'long'"),
        (OPENAI, {"activation_fn_kwargs": {"k": 4, "signed": True}}, "a signed or fine-tuned one"),
        (LLAMA, {"hook_point_out": "blocks.15.hook_mlp_out"}, "is a transcoder"),
        (LLAMA, {"act_fn": "topk"}, "is not encoded as"),
        (BENCH, {"trainer": {"dict_class": "CrossCoder"}}, "is a CrossCoder"),
        (BENCH, {"buffer": {"io": "in"}}, "does not read a module's output"),
        (BENCH, {"trainer": None}, "configuration is missing or damaged"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(tmp_path, release, changes, message):
    with pytest.raises(DimprobeError, match=message):
        read(copied(release, tmp_path / "sae", **changes))


def test_weights_that_lack_a_number_are_refused(tmp_path):
    file = copied(DISTILLED, tmp_path / "a") / "sae_weights.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items() if "norm" not in name}, file)
    with pytest.raises(DimprobeError, match="needs a scaling factor"):
        load(file)
    file = copied(BENCH, tmp_path / "b") / "ae.pt"
    torch.save(torch.load(file) | {"threshold": torch.tensor(-1.0)}, file)
    with pytest.raises(DimprobeError, match="before it had a threshold"):
        load(file)


def test_a_pt_file_is_read_only_as_weights(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    file = copied(BENCH, tmp_path / "sae") / "ae.pt"
    whole = file.read_bytes()
    torch.save(torch.load(file) | {"extra": Touches()}, file)
    with pytest.raises(DimprobeError, match="could run code"):
        load(file)
    assert not (tmp_path / "ran").exists()
    for damaged in (whole[:900], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        file.write_bytes(damaged)
        with pytest.raises(DimprobeError, match=r"[Dd]ownload it again"):
            load(file)


def test_gemma_scope_is_asked_for_its_site_and_checked_against_its_model(tmp_path):
    encoder = encoder_for(save_tiny_model(tmp_path / "model", "gpt_neox"))
    unnamed = [read(copied("gemma-scope-pt-res", tmp_path / "saes"))]
    with pytest.raises(DimprobeError, match="says which site it reads"):
        sites_of(encoder, "last", None, unnamed)
    assert [(site.layer, site.component) for site in sites_of(encoder, "last", "attention", unnamed)] == [
        (2, "attention")
    ]
    assert (
        read(copied("gemma-scope-pt-res", tmp_path / "my-res/gemma-scope-2b-pt-mlp")).component
        == "mlp_output"
    )

    second = read(
        copied("gemma-scope-2/attn_out/layer_1_width_32", tmp_path / "2", model_name="google/gemma-3-1b-pt")
    )
    second.check_model("google/gemma-3-1b-it")
    with pytest.raises(DimprobeError, match="was trained on google/gemma-3-1b-pt"):
        second.check_model("google/gemma-3-4b-pt")


@pytest.mark.parametrize(
    ("written", "kept"), [("gpt2-small/6-res-jb", True), ("../x?y", False), (None, False)]
)
def test_a_neuronpedia_id_is_kept_if_it_is_one(tmp_path, written, kept):
    assert read(copied(JB, tmp_path / "sae", neuronpedia_id=written)).neuronpedia_id == (
        written if kept else None
    )
