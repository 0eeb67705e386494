"""Choosing among the SAEs of a folder, an upload or a repository."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import probing
from probing.encoders.sae.files import read_saes, revision_of, sae_upload
from probing.errors import DimprobeError
from probing.operations.inputs import sites_of
from tests.probing.encoders.test_hub import COMMIT, hub_environment, publish, server  # noqa: F401 (a fixture)
from tests.support.embedding import embed_with, encoder_for, run_python
from tests.support.models import save_tiny_model, word_vectors

HERE = Path(__file__).with_name("references")
SEVERAL = {
    "releases/pythia-70m-deduped__res-sm_processed": [1, 2],
    "releases/SAE-Res-Qwen3-1.7B-Base-W32K-L0_50": [1, 2],
    "releases/Llama3_1-8B-Base-LXR-8x": [16, 17],
}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return encoder_for(save_tiny_model(tmp_path_factory.mktemp("model"), "gpt_neox", hidden_size=16))


def add(folder, hook, **metadata):
    cfg = shutil.copytree(HERE / "saelens/topk", folder) / "cfg.json"
    cfg.write_text(json.dumps(json.loads(cfg.read_text()) | {"metadata": {"hook_name": hook, **metadata}}))


@pytest.fixture
def folder(tmp_path):
    """Named as OpenAI's are, in an order that is not that of their layers."""
    add(tmp_path / "saes/v5_layer_b.pt", "blocks.0.hook_resid_post", context_size=32)
    add(tmp_path / "saes/v5_layer_a.pt", "blocks.2.hook_resid_post", context_size=16, prepend_bos=True)
    return tmp_path / "saes"


def places(sites):
    return [(site.layer, site.component) for site in sites]


@pytest.mark.parametrize("layers", ["all", [3, 1, 3]])
def test_a_joint_search_takes_one_sae_for_each_layer(folder, encoder, layers):
    saes = read_saes(str(folder), layers, joint=True)
    assert [(sae.layer, sae.start_token, sae.context_size) for sae in saes] == [(1, True, 16), (3, True, 16)]
    sites = sites_of(encoder, layers, "residual", saes)
    assert (places(sites), [site.sae for site in sites]) == ([(1, "residual"), (3, "residual")], saes)

    alone = [read_saes(str(folder), [layer], joint=False) for layer in (1, 3)]
    assert [revision_of(each) for each in alone] == [sae.revision for sae in saes]
    assert len({revision_of(saes), *map(revision_of, alone)}) == 3


def test_a_joint_search_of_saes_predicts_from_the_features_that_it_names(tmp_path, encoder):
    for block in (0, 2):
        add(tmp_path / f"saes/{block}", f"blocks.{block}.hook_resid_post")
    options = {"model": encoder.name, "sae": tmp_path / "saes", "attributes": ["Number"], "quiet": True}
    outcome = probing.run("sample", joint=True, k=12, bootstrap=0, **options)
    (result,) = outcome.results
    assert (result.widths, {name[:7] for name in result.dimension_names}) == (
        {1: 32, 3: 32},
        {"L1.sae.", "L3.sae."},
    )

    alone = [
        word_vectors(embed_with(encoder.name, [["the", "dogs"]], layers=[layer], sae=options["sae"]), layer)
        for layer in (1, 3)
    ]
    # A random SAE cannot tell which words have the attribute.
    next(outcome.save(tmp_path / "out").glob("*/presence.safetensors")).unlink()
    loaded = probing.load(tmp_path / "out")
    assert loaded.predict("the dogs").p_Plur[1] == pytest.approx(
        result.probe.predict_proba(np.hstack(alone))[1, 0], abs=1e-4
    )
    shutil.copy(HERE / "saelens/standard/sae_weights.safetensors", tmp_path / "saes/0")
    with pytest.raises(DimprobeError, match="has changed since"):
        loaded.predict("the dogs")


def test_without_saes_the_sites_are_the_encoders(encoder):
    assert sites_of(encoder, "all", "mlp", []) == encoder.sites("all", "mlp")


@pytest.mark.parametrize(
    ("more", "layers", "joint", "message"),
    [
        (None, "all", False, "holds 2 SAEs. Choose one by its layer, search them with --layer all --joint"),
        (None, "last", True, "holds 2 SAEs.*--layer all"),
        (None, [1, 2], True, "has no SAE at layer 2. Choose from layers 1, 3"),
        (("c", "blocks.1.hook_resid_pre", {}), "all", True, "holds 2 SAEs at layer 1.*c, v5_layer_b.pt"),
        (("c", "blocks.1.hook_mlp_out", {}), "all", True, r"different sites: residual .*mlp_output \(c\)"),
        (
            ("c", "blocks.1.hook_resid_post", {"prepend_bos": False}),
            "all",
            True,
            "layer 3 .* a start token.*layer 2",
        ),
        (("c", "blocks.1.attn.hook_q", {}), "all", True, "whose layer is unknown.*: c"),
        (
            ("layers.1", "blocks.0.hook_resid_post", {}),
            "all",
            True,
            "named after layer 2, and its configuration does not say so",
        ),
    ],
)
def test_a_folder_that_does_not_give_one_to_a_layer_is_refused(folder, more, layers, joint, message):
    if more:
        add(folder / more[0], more[1], **more[2])
    with pytest.raises(DimprobeError, match=message):
        read_saes(str(folder), layers, joint=joint)


def test_a_folders_name_chooses_only_where_the_configuration_says_nothing(folder):
    add(folder / "layer_1", None)
    add(folder / "layer_7", "blocks.7.hook_resid_pre")
    chosen = [read_saes(str(folder), [layer], joint=False)[0].weights.parent.name for layer in (2, 7)]
    assert chosen == ["layer_1", "layer_7"]


def test_one_sae_does_not_stand_for_two_layers(folder):
    with pytest.raises(DimprobeError, match="has no SAE at layer 2"):
        read_saes(str(folder / "v5_layer_b.pt"), [1, 2], joint=True)


def test_the_site_chooses_among_a_layers_saes(tmp_path, encoder):
    for name in ("layers.0", "layers.1", "layers.0.mlp", "layers.1.mlp"):
        shutil.copytree(HERE / "sparsify/layers.0", tmp_path / name)
    for site, expected in {
        "residual": [(1, "residual"), (2, "residual")],
        "module:layers.*.mlp": [(1, "module:layers.0.mlp"), (2, "module:layers.1.mlp")],
        # As a stored result may name it.
        "module:layers.0.mlp": [(1, "module:layers.0.mlp"), (2, "module:layers.1.mlp")],
    }.items():
        saes = read_saes(str(tmp_path), "all", joint=True, site=site)
        assert places(sites_of(encoder, "all", site, saes)) == expected
    with pytest.raises(DimprobeError, match="Leave out the site"):
        sites_of(encoder, "all", "attention", saes)


@pytest.mark.parametrize(("release", "layers"), [*SEVERAL.items(), ("sparsify", [1, 2])])
@pytest.mark.parametrize("joint", [False, True])
def test_an_upload_holds_the_same_saes(tmp_path, release, layers, joint):
    layers = layers if joint else layers[1:]
    with sae_upload(str(HERE / release), layers, joint=joint) as (files, _):
        for name, path in files.items():
            shutil.copy(path, tmp_path / name)
    here, there = (read_saes(str(root), layers, joint=joint) for root in (HERE / release, tmp_path))
    assert [sae.layer for sae in there] == layers
    assert [(sae.revision, sae.model, sae.doubts) for sae in there] == [
        (sae.revision, sae.model, sae.doubts) for sae in here
    ]


def test_a_repository_gives_only_the_weights_that_are_read_and_all_from_one_commit(server, folder, tmp_path):  # noqa: F811
    add(folder / "v5_layer_c.pt", "blocks.1.hook_resid_post")
    publish(
        server,
        "lab/saes",
        {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.glob("*/*")},
    )
    server.replies["/api/models/lab/saes"] = server.replies[f"/api/models/lab/saes/revision/{COMMIT}"]
    code = """
        import json, sys
        from probing.encoders.sae.files import read_saes, revision_of
        print(revision_of(read_saes("lab/saes", json.loads(sys.argv[1]), joint=True)))
    """
    environment = hub_environment(server, tmp_path)
    for layers, more in ([1, 3], {}), ([3], {"HF_HUB_OFFLINE": "1"}):
        expected = revision_of(read_saes(str(folder), layers, joint=True))
        assert run_python(code, layers, env=environment | more).strip() == expected
    assert not any("layer_c.pt/sae_weights" in path for path in server.requests)
