"""Models of pictures and of sound, against plain hooks, and through everything that a probe leads to."""

import base64
import io
import re

import numpy as np
import pandas
import pytest
import soundfile
import torch
import transformers
from PIL import Image
from torch.nn.functional import cross_entropy

import probing
from probing import DimprobeError
from tests.support.embedding import assert_close
from tests.support.media import (
    SHAPES,
    picture,
    processor_for,
    save_media_model,
    save_pictures,
    save_recordings,
    tone,
)
from tests.support.models import save_tiny_model

INPUT_OF = {
    "mlp": r".*\.1\.(mlp\.fc2|feed_forward\.output_dense|fc2|output\.dense)",
    "attention": r".*\.1\.(attention|self_attn)\.(o_proj|out_proj|output\.dense)",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: save_media_model(tmp_path_factory.mktemp(family), family) for family in SHAPES}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return save_pictures(tmp_path_factory.mktemp("media") / "pictures")


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return save_recordings(tmp_path_factory.mktemp("media") / "recordings")


@torch.no_grad()
def plain_states(folder, family, content, site, layer=2):
    """(positions, width) for one input by itself, without any padding."""
    model, seen = transformers.AutoModel.from_pretrained(folder), []
    model = model.get_encoder() if family == "whisper" else model
    for path, module in model.named_modules():
        if site != "residual" and re.fullmatch(INPUT_OF[site], f".{path}"):
            module.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    rate = {} if isinstance(content, Image.Image) else {"sampling_rate": 16_000}
    output = model(**processor_for(family)(content, return_tensors="pt", **rate), output_hidden_states=True)
    (state,) = seen or [(*output.hidden_states[:2], output.last_hidden_state)[layer]]
    state = state[0].flatten(1).T if family == "resnet" else state[0]
    return state[: -(-len(content) // 320) if family == "whisper" else None].numpy()


@pytest.mark.parametrize(
    ("family", "site", "layer"),
    [(family, "residual", layer) for family in SHAPES for layer in (0, 1, 2)]
    + [(family, site, 2) for family in SHAPES if family != "resnet" for site in INPUT_OF],
)
def test_vectors_are_those_of_a_plain_hook(models, pictures, recordings, family, site, layer):
    is_sound = family in ("wav2vec2", "whisper")
    paths = sorted(recordings.glob("?.wav") if is_sound else pictures.glob("*/0[01].png"))[:4]
    contents = [soundfile.read(path)[0] if is_sound else Image.open(path) for path in paths]
    states = [plain_states(models[family], family, each, site, layer) for each in contents]
    for pooling, pool in (("mean", np.mean), ("max", np.max)):
        found = probing.activations(
            paths, model=models[family], site=site, layers=layer, pooling=pooling, quiet=True
        )
        assert_close(found.array, np.stack([pool(each, axis=0) for each in states]))


@pytest.mark.parametrize("family", ["wav2vec2", "whisper"])
def test_a_span_of_time_pools_its_own_frames(models, tmp_path, family):
    rows = []
    for number in range(12):
        sound = np.concatenate([tone("low", 0.4, number), tone("high", 0.6, number)])
        soundfile.write(tmp_path / f"{number}.wav", sound, 16_000, "FLOAT")
        rows += [
            (f"{number}.wav", *span)
            for span in ((0.1, 0.3, "low"), (0.5, 0.9, "high"), (0.601, 0.605, "high"))
        ]
    pandas.DataFrame(rows, columns=["file_name", "start", "end", "phone"]).to_csv(
        tmp_path / "phones.csv", index=False
    )
    found = probing.activations(tmp_path / "phones.csv", model=models[family], layers=2, quiet=True)
    states = plain_states(models[family], family, sound, "residual")
    assert_close(found.array[-3:], np.stack([states[5:15].mean(0), states[25:45].mean(0), states[30]]))
    assert found.examples.groupby("text").split.nunique().max() == 1

    outcome = probing.run(tmp_path / "phones.csv", model=models[family], k=2, quiet=True)
    assert outcome.results[0].cards[0].top[0].tokens[0].endswith(" s")
    assert list(outcome.predict(tmp_path / "phones.csv").word[:2]) == ["0.wav, 0.1–0.3 s", "0.wav, 0.5–0.9 s"]


def test_a_recording_longer_than_the_model_takes_is_read_in_windows(models, tmp_path):
    soundfile.write(tmp_path / "long.wav", sound := tone("low", 3.2, 0), 16_000, "FLOAT")
    found = probing.activations([tmp_path / "long.wav"], model=models["whisper"], layers=2, quiet=True)
    halves = [plain_states(models["whisper"], "whisper", half, "residual") for half in np.split(sound, 2)]
    assert_close(found.array[0], np.concatenate(halves).mean(0))


@pytest.mark.parametrize("family", ["vit", "resnet", "wav2vec2"])
def test_a_request_with_no_options_gives_cards_a_baseline_and_predictions(
    models, pictures, recordings, tmp_path, family
):
    is_sound = family == "wav2vec2"
    data, surface = (recordings, "mean spectra and length") if is_sound else (pictures, "pixels")
    outcome = probing.run(data, model=models[family], quiet=True)
    (result,), page = outcome.results, (outcome.save(tmp_path / "out") / "report.html").read_text()
    top = result.cards[0].top[0]

    assert min(result.curves.auroc[-1], result.baselines["text"].auroc) > 0.85
    assert f"{surface} alone" in page
    assert Image.open(io.BytesIO(base64.b64decode(top.picture))).width == 224
    assert top.picture in page
    assert ("<audio" in page, "<script" in page) == (is_sound, False)

    loaded = probing.load(tmp_path / "out")
    new = (
        [recordings / "0.wav", recordings / "1.wav"] if is_sound else [picture("red", 7), picture("green", 8)]
    )
    assert list(loaded.predict(new).value) == (["low", "high"] if is_sound else ["red", "green"])
    assert probing.transfer(loaded, data, quiet=True).results[0]["text_auroc"] > 0.95
    named = probing.cards(result.dimension_names[:1], model=models[family], card_corpus=data, quiet=True)
    assert named[0].top[0].tokens == top.tokens
    assert named.plot().axes[0].images


def test_a_model_in_memory_gives_the_vectors_of_its_folder(models, pictures):
    model = transformers.AutoModel.from_pretrained(models["dinov2"])
    held = probing.activations(pictures, model=model, tokenizer=processor_for("dinov2"), quiet=True)
    assert_close(held.array, probing.activations(pictures, model=models["dinov2"], quiet=True).array)


@pytest.mark.parametrize("family", ["vit", "resnet", "wav2vec2"])
def test_ablating_a_classifier_changes_its_loss_as_a_plain_hook_does(pictures, recordings, tmp_path, family):
    is_sound = family == "wav2vec2"
    head, names = ("Audio", ["high", "low"]) if is_sound else ("Image", ["Green, verdant", "red"])
    head, data = f"AutoModelFor{head}Classification", recordings if is_sound else pictures
    folder = save_media_model(tmp_path, family, head, id2label=dict(enumerate(names)))
    outcome = probing.ablate(data, model=folder, values=names[1], to="zero", k=1, layers=[1], quiet=True)
    effect = outcome.results[0].rankings["effect"]
    rows = probing.activations(data, model=folder, quiet=True).examples
    files = rows.text[(rows.split == "test") & (rows.iloc[:, -1] == names[1])]
    model = getattr(transformers, head).from_pretrained(folder)
    index = int(effect.dimension_names[0].split(".")[-1])

    @torch.no_grad()
    def loss():
        rate = {"sampling_rate": 16_000} if is_sound else {}
        contents = (soundfile.read(data / name)[0] if is_sound else Image.open(data / name) for name in files)
        logits = torch.cat(
            [model(**processor_for(family)(each, return_tensors="pt", **rate)).logits for each in contents]
        )
        return float(cross_entropy(logits.double(), torch.ones(len(files), dtype=torch.long)))

    before = loss()
    pattern, axis = (r".*stages\.1", 1) if family == "resnet" else (INPUT_OF["mlp"].replace(".1", ".0"), 2)
    (module,) = (module for path, module in model.named_modules() if re.fullmatch(pattern, path))
    module.register_forward_pre_hook(lambda _, args: args[0].index_fill(axis, torch.tensor([index]), 0))
    assert effect.loss_change[0] == pytest.approx(loss() - before, rel=0.02, abs=2e-7)
    assert effect.loss_change[0] == pytest.approx(effect.estimates[0], rel=0.7)
    assert (
        "<img"
        in (outcome.save(tmp_path / "out") / "report.html").read_text().partition("first respond to")[2]
    )


def test_what_does_not_apply_is_refused_plainly(models, pictures, recordings, tmp_path):
    probe = probing.run(
        pictures, model=models["vit"], k=2, cards=False, long_sentences="drop", drop_as_mbert=True, quiet=True
    )
    classifier = save_media_model(tmp_path / "classifier", "vit", "AutoModelForImageClassification")
    for message, attempt in {
        "reads text, and this needs a model that reads pictures": lambda: probing.run(
            pictures, model=save_tiny_model(tmp_path / "bert")
        ),
        "reads pictures, and this needs a model that reads sound": lambda: probing.run(
            recordings, model=models["vit"]
        ),
        "reads pictures, and this needs a model that reads text": lambda: probing.run(
            "sample", model=models["vit"]
        ),
        "chat is for text": lambda: probing.run(pictures, model=models["vit"], chat=True),
        "is not a classifier": lambda: probing.ablate(pictures, model=models["vit"]),
        "has no loss for them: green": lambda: probing.ablate(pictures, model=classifier),
        "Steering needs a causal language model": lambda: probe.steer(["a"], toward="red"),
        "A monitor watches text": lambda: probe.monitor(["a"], value="red"),
        "Give some with card_corpus": lambda: probing.cards("L1.mlp.0", model=models["vit"]),
    }.items():
        with pytest.raises(DimprobeError, match=message):
            attempt()
