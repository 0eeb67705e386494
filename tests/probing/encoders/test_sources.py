from pathlib import Path

import pytest

from probing.encoders.hf.lengths import too_long
from probing.encoders.naming import anchored, local_path, uses_gpu
from probing.errors import DimprobeError
from tests.support.embedding import embed_with, run_python
from tests.support.models import SENTENCES


@pytest.mark.parametrize(
    ("model", "path", "gpu"),
    [
        ("gpt2", None, True),
        ("org/model-1.5", None, True),
        ("fasttext:lt", None, False),
        ("./org/model", "org/model", True),
        ("../model", "../model", True),
        ("org/..", "org/..", True),
        ("a/b/c", "a/b/c", True),
        ("/models/bert", "/models/bert", True),
        ("~/bert", Path.home() / "bert", True),
        ("org/vectors.VEC", "org/vectors.VEC", False),
        ("vectors.npy", "vectors.npy", False),
        ("tagger:runs/one", "runs/one", True),
    ],
)
def test_the_spelling_decides_what_is_read(model, path, gpu):
    assert local_path(model) == (path and Path(path).absolute())
    assert uses_gpu(model) == gpu
    assert local_path(anchored(model)) == local_path(model)


def test_a_hub_name_is_never_read_as_a_folder(tiny_bert, monkeypatch):
    folder = Path(tiny_bert)
    monkeypatch.chdir(folder.parents[1])
    name = f"{folder.parent.name}/{folder.name}"

    assert local_path(name) is None
    with pytest.raises(DimprobeError, match=f"Write ./{name} for the folder"):
        embed_with(name, SENTENCES)
    assert anchored(name) == tiny_bert
    assert embed_with(f"./{name}", SENTENCES).layers[3].shape == (16, 32)


@pytest.mark.parametrize(
    ("model", "options", "field", "message"),
    [
        ("./absent", {}, "model", "absent does not exist. A model is a Hugging Face name"),
        ("absent.vec", {}, "model", "There is no file .*absent.vec. A model is"),
        ("fasttext:../x", {}, "model", "names no language"),
        ("vectors.vec", {"layers": [12]}, "layers", "no layer 12. Its only layer is 0"),
        ("vectors.vec", {"untrained_seed": 0}, "controls", "Only a Hugging Face model has an untrained"),
        ("./folder", {"revision": "main"}, "revision", "Only a model on the Hugging Face Hub"),
    ],
)
def test_a_wrong_request_names_its_field(model, options, field, message):
    with pytest.raises(DimprobeError, match=message) as caught:
        embed_with(model, SENTENCES, **options)
    assert caught.value.field == field


def test_only_transformers_have_a_length_limit():
    assert too_long([["word"] * 10_000], "vectors.vec", None).tolist() == [False]


def test_what_the_api_and_the_cli_import_is_light():
    code = """
        import sys, probing.embeddings.cache, probing.embeddings.lengths, probing.embeddings.sources
        print(sorted({"torch", "transformers"} & set(sys.modules)))
    """
    assert run_python(code) == "[]\n"
