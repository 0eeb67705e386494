import json

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from probing.errors import DimprobeError
from tests.support.embedding import embed_with, layers_of
from tests.support.models import word_vectors

# Twelve sentences, so that HDF5's names sort in another order than their numbers.
TEXT = [["word"] * (1 + number % 3) for number in range(12)]
STARTS = np.cumsum([len(sentence) for sentence in TEXT])[:-1]
# Whole numbers below 256 are exact in every type of float.
VECTORS = np.random.default_rng(0).integers(-200, 200, size=(3, 24, 5)).astype(np.float32)


def npy(folder, vectors, dtype="<f4"):
    np.save(folder / "vectors.npy", vectors.astype(dtype))
    return folder / "vectors.npy"


def safetensors(folder, vectors, dtype=torch.float32):
    tensors = vectors if isinstance(vectors, dict) else {"vectors": vectors}
    save_file(
        {name: torch.tensor(array, dtype=dtype) for name, array in tensors.items()}, folder / "v.safetensors"
    )
    return folder / "v.safetensors"


def hdf5(folder, vectors, starts=STARTS):
    with h5py.File(folder / "vectors.hdf5", "w") as file:
        for number, sentence in enumerate(np.split(vectors, starts, axis=-2)):
            file[str(number)] = sentence
        file["sentence_to_index"] = ["{}"]
    return folder / "vectors.hdf5"


def json_lines(folder, vectors, starts=STARTS):
    with (folder / "vectors.json").open("w") as file:
        for number, sentence in enumerate(np.split(vectors.swapaxes(0, 1), starts)):
            layers = (
                [{"index": n, "values": row} for n, row in enumerate(word)] for word in sentence.tolist()
            )
            features = [{"token": "wo##rd", "layers": word} for word in layers]
            print(json.dumps({"linex_index": number, "features": features}), file=file)
    return folder / "vectors.json"


@pytest.mark.parametrize(
    ("save", "options", "copied"),
    [
        (npy, {}, False),
        (npy, {"dtype": "<f2"}, False),
        (npy, {"dtype": ">f8"}, True),
        (safetensors, {}, False),
        (safetensors, {"dtype": torch.bfloat16}, True),
        (hdf5, {}, True),
        (json_lines, {}, True),
    ],
)
def test_every_format_gives_the_vectors_that_were_saved(save, options, copied, tmp_path):
    path = save(tmp_path, VECTORS, **options)
    assert list(layers_of(embed_with(path, TEXT))) == [2]
    embedding = embed_with(path, TEXT, layers="all")
    assert np.array_equal([word_vectors(embedding, layer) for layer in range(3)], VECTORS)
    assert (layers_of(embedding)[1].filename != path) == copied
    with pytest.raises(DimprobeError, match=r"no layer 3\. Its layers are 0 to 2"):
        embed_with(path, TEXT, layers=[3])


@pytest.mark.parametrize("save", [npy, safetensors, hdf5])
def test_a_matrix_is_layer_zero(save, tmp_path):
    assert np.array_equal(word_vectors(embed_with(save(tmp_path, VECTORS[1]), TEXT), 0), VECTORS[1])


def test_tensors_may_be_named_by_layer(tmp_path):
    path = safetensors(tmp_path, {"layer_12": VECTORS[0], "layer_6": VECTORS[1]})
    assert np.array_equal(word_vectors(embed_with(path, TEXT), 12), VECTORS[0])
    with pytest.raises(DimprobeError, match="Its layers are 6, 12"):
        embed_with(path, TEXT, layers=[7])


@pytest.mark.parametrize("save", [npy, safetensors])
def test_a_wrong_number_of_words_is_refused_with_both_counts(save, tmp_path):
    with pytest.raises(DimprobeError, match="has 23 vectors, and the treebank has 24 words"):
        embed_with(save(tmp_path, VECTORS[:, 1:]), TEXT)


@pytest.mark.parametrize("save", [hdf5, json_lines])
def test_neurox_files_are_checked_sentence_by_sentence(save, tmp_path):
    path = save(tmp_path, VECTORS)
    with pytest.raises(DimprobeError, match="has 12 sentences, and the treebank has 9"):
        embed_with(path, TEXT[:9])
    with pytest.raises(DimprobeError, match="has 12 sentences, and the treebank has 24"):
        embed_with(path, TEXT * 2)
    same_total = save(tmp_path, VECTORS, [1, 4, *STARTS[2:]])
    with pytest.raises(DimprobeError, match="has 3 vectors for sentence 2, and the treebank has 2 words"):
        embed_with(same_total, TEXT)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("save", [npy, safetensors, hdf5, json_lines])
def test_values_that_are_not_finite_are_refused(save, value, tmp_path):
    vectors = VECTORS.copy()
    vectors[2, 4, 1] = value
    with pytest.raises(
        DimprobeError, match="NaN or infinite value at layer 2 for the word 'word' in sentence 3"
    ):
        embed_with(save(tmp_path, vectors), TEXT)


@pytest.mark.parametrize("kept", [0, 20, -30])
@pytest.mark.parametrize("save", [npy, safetensors, hdf5, json_lines])
def test_a_file_that_is_cut_short_is_refused(save, kept, tmp_path):
    path = save(tmp_path, VECTORS)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DimprobeError, match=f"{path.name} is (cut short|not a NeuroX)"):
        embed_with(path, TEXT)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: npy(folder, VECTORS, object), "not a plain .npy array"),
        (lambda folder: npy(folder, VECTORS, "<i4"), "holds int32 values"),
        (lambda folder: npy(folder, VECTORS[0, 0]), r"has the shape \(5,\)"),
        (lambda folder: safetensors(folder, VECTORS[:, :0]), r"has the shape \(3, 0, 5\)"),
        (lambda folder: safetensors(folder, VECTORS, torch.int64), "holds I64 values"),
        (lambda folder: safetensors(folder, {"a": VECTORS, "b": VECTORS}), r"holds 2 tensors \(a, b\)"),
        (lambda folder: hdf5(folder, VECTORS.astype(int)), "is not floats shaped"),
    ],
)
def test_a_file_of_something_else_is_refused(make, message, tmp_path):
    with pytest.raises(DimprobeError, match=message):
        embed_with(make(tmp_path), TEXT)


def test_hdf5_links_to_other_files_are_not_followed(tmp_path):
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["0"] = h5py.ExternalLink(str(hdf5(tmp_path, VECTORS)), "0")
    with pytest.raises(DimprobeError, match="not a dataset stored in the file itself"):
        embed_with(tmp_path / "link.h5", TEXT[:1])
