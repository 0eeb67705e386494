import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from probing.errors import DimprobeError
from probing.schema.tagger_jobs import EvaluationSettings, TaggerSettings
from probing.tagger.card import Sentence
from probing.tagger.figures import draw_tagger
from probing.tagger.network import load_tagger
from probing.tagger.training import CHECKPOINT_FILE
from tests.support.planted import saved_figures
from tests.support.taggers import HELD_OUT, conllu, evaluate, noun, toy_settings, train

QUICK = {"source_size": 32, "upsample": 1, "lstm_layers": 2, "epochs": 3}


class KilledError(Exception):
    pass


def train_until(stage, settings, folder):
    def progress(current, done, total):
        if current.startswith(stage) and done:
            raise KilledError

    with pytest.raises(KilledError):
        train(settings, folder, progress)


def test_a_bundle_that_training_never_contained_is_tagged_right(toy):
    tagger = load_tagger(toy.folder, torch.device("cpu"))
    new = [{"UPOS": "NOUN", **features} for features in HELD_OUT]
    assert not any(bundle in tagger.blueprint.vocabulary.bundles for bundle in new)
    tagged = tagger.predict([Sentence([noun("sole", features)[0], "paraz"]) for features in HELD_OUT], "xt")
    assert sum(word.bundle == bundle for word, bundle in zip(tagged[::2], new, strict=True)) >= 2
    assert toy.outcome.test.new_bundles == 20
    assert toy.outcome.test.new_bundles_right >= 8


def test_the_baseline_learns_the_seen_bundles_and_no_other(tmp_path):
    outcome = train(toy_settings(tmp_path, architecture="baseline"), tmp_path / "tagger")
    assert outcome.dev.accuracy > 0.9
    assert (outcome.test.new_bundles, outcome.test.new_bundles_right) == (20, 0)


def test_the_folder_holds_the_model_and_its_figures(toy):
    with saved_figures() as figures:
        draw_tagger(toy.outcome, toy.folder)
    assert set(figures) == {"learning.png", "pairwise.png", "transitions.png"}
    assert {path.name for path in toy.folder.iterdir()} == {
        "model.safetensors",
        "tagger.json",
        *figures,
    }
    assert "Person[psor]=2" in figures["pairwise.png"]
    assert toy.outcome.epochs[-1].loss < toy.outcome.epochs[0].loss / 5


def test_evaluating_the_saved_tagger_repeats_training_s_scores(toy):
    request = {"tagger": str(toy.folder), "dataset": toy.settings.target, "device": "cpu"}
    assert evaluate(EvaluationSettings(**request)).scores == toy.outcome.test
    assert evaluate(EvaluationSettings(**request, split="dev")).scores == toy.outcome.dev
    assert evaluate(EvaluationSettings(**request | {"dataset": toy.settings.source})).language == "xs"
    with pytest.raises(DimprobeError, match=r"no labelled test split\. It has: train"):
        evaluate(EvaluationSettings(**request | {"dataset": toy.settings.source}, split="test"))


def test_training_stops_early_and_keeps_the_best_epoch(tmp_path):
    settings = toy_settings(tmp_path, epochs=50, patience=2, pairwise=False, transitions=False)
    outcome = train(settings, tmp_path / "long")
    assert len(outcome.epochs) == outcome.best_epoch + 2 < 50
    assert outcome.dev.micro_f1 == max(epoch.dev.micro_f1 for epoch in outcome.epochs)
    short = train(settings.model_copy(update={"epochs": outcome.best_epoch}), tmp_path / "short")
    assert [any("still rising" in note for note in each.notes) for each in (outcome, short)] == [False, True]
    assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("long", "short")), atol=0, rtol=0
    )


# On a GPU, sums are taken in no fixed order.
@pytest.mark.parametrize(
    ("device", "tolerance"), [("cpu", 0), pytest.param("cuda", 0.01, marks=pytest.mark.cuda)]
)
def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path, device, tolerance):
    settings = toy_settings(tmp_path, **QUICK, device=device)
    unbroken = train(settings, tmp_path / "unbroken")
    train_until("training, epoch 2", settings, tmp_path / "broken")
    stages = set()
    resumed = train(settings, tmp_path / "broken", lambda stage, *_: stages.add(stage))

    assert {stage for stage in stages if "epoch" in stage} == {f"training, epoch {n} of 3" for n in (2, 3)}
    assert "Training resumed after epoch 1." in resumed.notes
    assert resumed.best_epoch > 1
    losses = [[epoch.loss for epoch in outcome.epochs] for outcome in (resumed, unbroken)]
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("broken", "unbroken")]
    assert_close(*losses, atol=tolerance, rtol=0)
    assert_close(*weights, atol=tolerance, rtol=0)


@pytest.mark.cuda
def test_a_tagger_trained_on_a_gpu_scores_the_same_on_a_cpu(tmp_path):
    settings = toy_settings(tmp_path, device="cuda")
    outcome = train(settings, tmp_path / "tagger")
    on_cpu = evaluate(
        EvaluationSettings(tagger=str(tmp_path / "tagger"), dataset=settings.target, device="cpu")
    )
    assert outcome.dev.accuracy > 0.9
    assert on_cpu.scores.headline() == pytest.approx(outcome.test.headline(), abs=0.02)


def test_a_checkpoint_is_resumed_only_with_the_same_data(tmp_path):
    settings, folder = toy_settings(tmp_path, **QUICK), tmp_path / "tagger"
    train_until("training, epoch 2", settings, folder)
    checkpoint = (folder / CHECKPOINT_FILE).read_bytes()
    with pytest.raises(DimprobeError, match="differs in: the treebanks' content"):
        train(settings.model_copy(update={"target_size": 9}), folder)
    with pytest.raises(DimprobeError, match="No trained tagger"):
        load_tagger(folder, torch.device("cpu"))
    assert (folder / CHECKPOINT_FILE).read_bytes() == checkpoint

    (folder / CHECKPOINT_FILE).write_bytes(checkpoint[:-100])
    with pytest.raises(DimprobeError, match=r"checkpoint is damaged.*--fresh"):
        train(settings, folder)


def test_a_feature_with_a_value_for_every_word_is_refused(tmp_path):
    (tmp_path / "glossed.conllu").write_text(conllu([("a", "X", f"Gloss={n}")] for n in range(1200)))
    with pytest.raises(DimprobeError, match="Gloss has the most, 1,080"):
        train(TaggerSettings(target=str(tmp_path / "glossed.conllu")), tmp_path / "tagger")
