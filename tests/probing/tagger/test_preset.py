"""`--preset multilingual`, and the options that it is made of."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from probing.errors import DimprobeError
from probing.schema.fields import parse_settings
from probing.schema.tagger_jobs import EvaluationSettings, TaggerSettings
from probing.tagger.training import Trainer
from tests.probing.tagger.test_model import SENTENCES, random_tagger
from tests.probing.tagger.test_training import train_until
from tests.support.taggers import evaluate, train, write_treebank


@pytest.fixture
def over_useless_vectors(tmp_path):
    """The preset for the made-up language, with an encoder that tells its words apart no better than chance."""
    target = write_treebank(tmp_path / "target", "xt", {"train": 200, "dev": 30, "test": 30})
    forms = {
        line.split("\t")[1]
        for path in (tmp_path / "target").iterdir()
        for line in path.open()
        if "\t" in line
    }
    (tmp_path / "words.vec").write_text(f"{len(forms)} 2\n" + "".join(f"{form} 1 0\n" for form in forms))
    encoder = {"encoder": str(tmp_path / "words.vec"), "encoder_layer": None}
    return {"preset": "multilingual", "target": target, "hidden_width": 64, "device": "cpu", **encoder}


def test_an_explicit_option_beats_the_preset_and_the_default_is_multilingual():
    preset = TaggerSettings(target="sample", epochs=2)
    assert (preset.encoder, preset.encoder_layer, preset.epochs) == ("FacebookAI/xlm-roberta-base", 6, 2)
    assert TaggerSettings.model_validate_json(preset.model_dump_json()) == preset
    paper = TaggerSettings(target="sample", preset="paper")
    assert (paper.encoder, paper.hidden_width, paper.output_layer) == (None, None, "paper")
    with pytest.raises(DimprobeError, match="hidden_width: only a frozen encoder has this setting"):
        parse_settings(TaggerSettings, {"target": "sample", "preset": "paper", "hidden_width": 8})


def test_affixes_tell_what_the_vectors_do_not(over_useless_vectors, tmp_path):
    outcome = train(TaggerSettings(**over_useless_vectors), tmp_path / "with")
    without = train(TaggerSettings(**over_useless_vectors | {"hidden_width": None}), tmp_path / "without")
    assert outcome.test.category_f1["Case"] > 0.95
    assert without.test.category_f1["Case"] < 0.5
    assert without.test.confident_share < 0.5 < outcome.test.confident_share
    again = evaluate(EvaluationSettings(tagger=str(tmp_path / "with"), dataset=outcome.settings.target))
    assert again.scores.headline() == pytest.approx(outcome.test.headline())


def test_a_resumed_run_keeps_its_place_in_the_schedule(over_useless_vectors, tmp_path):
    settings = TaggerSettings(**over_useless_vectors, epochs=3, upsample=1)
    train(settings, tmp_path / "unbroken")
    train_until("training, epoch 2", settings, tmp_path / "broken")
    assert train(settings, tmp_path / "broken").best_epoch > 1
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("broken", "unbroken")]
    assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize("architecture", ["factor_graph", "baseline"])
def test_a_joint_output_layer_carries_a_lesson_to_the_other_language_in_part(architecture):
    tagger = random_tagger(architecture=architecture, output_layer="joint", pairwise=False, transitions=False)
    tagger.eval().encoder.requires_grad_(False)
    for weights in tagger.head.parameters():
        weights.data.zero_()
    before, trainer = tagger.loss(SENTENCES, "bb").item(), Trainer(tagger, 0.05)
    for _ in range(20):
        trainer.step("aa", SENTENCES)
    assert tagger.loss(SENTENCES, "aa") < tagger.loss(SENTENCES, "bb") < before


def test_tables_have_their_own_step_size():
    tagger = random_tagger()
    before = {name: weights.clone() for name, weights in tagger.named_parameters()}
    Trainer(tagger, 0.01, 0.2).step("aa", SENTENCES, pace=0.5)
    with torch.no_grad():
        moved = {
            name: float((weights - before[name]).abs().max()) for name, weights in tagger.named_parameters()
        }
    # Adam's first step is its step size.
    assert [moved["head.shared_tables"], moved["head.language_tables.0"]] == pytest.approx([0.1, 0.1])
    assert moved["head.unary.0.weight"] == pytest.approx(0.005)


def test_with_little_lithuanian_the_preset_is_good_and_its_confident_labels_are_right(lithuanian, tmp_path):
    request = {"target": str(lithuanian), "target_size": 100, "upsample": 3}
    outcome = train(TaggerSettings(**request, preset="multilingual"), tmp_path / "tagger")
    assert outcome.test.micro_f1 > 0.7
    assert outcome.test.confident_share > 0.3
    assert outcome.test.confident_precision > 0.9
