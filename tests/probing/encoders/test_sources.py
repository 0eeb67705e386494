from pathlib import Path

import pytest

from probing.encoders.naming import anchored, parse_source
from probing.errors import DimprobeError
from tests.support.embedding import embed_with, layers_of, run_python, too_long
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
    assert parse_source(model).path == (path and Path(path).absolute())
    assert parse_source(model).uses_gpu == gpu
    assert parse_source(anchored(model)).path == parse_source(model).path


def test_a_hub_name_is_never_read_as_a_folder(tiny_bert, monkeypatch):
    folder = Path(tiny_bert)
    monkeypatch.chdir(folder.parents[1])
    name = f"{folder.parent.name}/{folder.name}"

    assert parse_source(name).path is None
    with pytest.raises(DimprobeError, match=f"Write ./{name} for the folder"):
        embed_with(name, SENTENCES)
    assert anchored(name) == tiny_bert
    assert layers_of(embed_with(f"./{name}", SENTENCES))[3].shape == (16, 32)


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
def test_a_wrong_request_names_its_field(model, options, field, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("vectors.vec").write_text("the 1 2\n")
    with pytest.raises(DimprobeError, match=message) as caught:
        embed_with(model, SENTENCES, **options)
    assert caught.value.field == field


def test_only_transformers_have_a_length_limit_and_asking_downloads_nothing():
    assert too_long([["word"] * 10_000], "fasttext:lt") == []


def test_what_the_api_and_the_cli_import_is_light():
    code = """
        import sys, probing.operations.context
        print(sorted({"torch", "transformers"} & set(sys.modules)))
    """
    assert run_python(code) == "[]\n"
