import io
import json
import shutil
from statistics import fmean

import numpy as np
import pytest
import torch

from probing.schema.tagger_jobs import TaggingSettings
from probing.tagger.card import Sentence, TaggedWord, Vocabulary
from probing.tagger.network import calibrated, fit_calibration, load_tagger
from tests.support.taggers import tag_into

NOM, ACC, PAST = {"Case": "Nom"}, {"Case": "Acc"}, {"Tense": "Past"}
VOCABULARY = Vocabulary.of({"xx": [Sentence(["a", "b", "c"], [NOM, ACC, PAST])]})


def guesses(bundle, chance_of, count=4000):
    """Words that are given `bundle` with some probability p, and truly have it with `chance_of(p)`."""
    chance = np.random.default_rng(0)
    probabilities = 1 / (1 + np.exp(-chance.uniform(0, 9, count)))
    words = [TaggedWord(bundle, dict.fromkeys(bundle, p)) for p in probabilities]
    return words, [bundle if chance.random() < chance_of(p) else {} for p in probabilities]


def confidence(bundle, probability, calibration):
    (value,) = calibrated(
        TaggedWord(bundle, dict.fromkeys(bundle, probability)), calibration
    ).confidence.values()
    return value


def test_honest_probabilities_stay_and_overstated_ones_fall():
    def tempered(p):
        return p**0.4 / (p**0.4 + (1 - p) ** 0.4)

    (honest, honest_gold), (bold, bold_gold) = guesses(NOM, lambda p: p), guesses(PAST, tempered)
    calibration = fit_calibration(honest + bold, honest_gold + bold_gold, VOCABULARY)
    for p in (0.7, 0.9, 0.99):
        assert confidence(NOM, p, calibration) == pytest.approx(p, abs=0.03)
        assert confidence(PAST, p, calibration) == pytest.approx(tempered(p), abs=0.03)


def test_a_label_that_is_annotated_only_some_of_the_time_is_never_confident():
    words, gold = guesses(NOM, lambda _: 0.6)
    calibration = fit_calibration(words, gold, VOCABULARY)
    chances = [calibrated(word, calibration).confidence["Case"] for word in words]
    assert max(chances) < 0.7
    assert fmean(chances) == pytest.approx(0.6, abs=0.03)
    # Acc was never predicted on dev, so it follows its category more than Tense does.
    assert confidence(ACC, 0.99, calibration) < confidence(PAST, 0.99, calibration) < 0.99


@pytest.mark.parametrize(("words", "gold"), [([], []), ([TaggedWord(NOM, {"Case": 1.0})], [NOM])])
def test_next_to_no_evidence_changes_next_to_nothing(words, gold):
    assert confidence(NOM, 0.8, fit_calibration(words, gold, VOCABULARY)) == pytest.approx(0.8, abs=0.01)


def test_a_stored_tagger_is_calibrated_for_its_target_alone(toy, tmp_path):
    old = shutil.copytree(toy.folder, tmp_path / "old")
    card = json.loads((old / "tagger.json").read_text())
    del card["calibration"]
    (old / "tagger.json").write_text(json.dumps(card | {"format_version": 1}))
    (tmp_path / "text.txt").write_text("solekmt paraz\n")

    def tag(folder, language):
        (word, _) = load_tagger(folder, torch.device("cpu")).predict(
            [Sentence(["solekmt", "paraz"])], language
        )
        settings = TaggingSettings(tagger=str(folder), file=str(tmp_path / "text.txt"), language=language)
        return word, any("not calibrated" in note for note in tag_into(settings, io.StringIO()).notes)

    (new, new_warns), (raw, raw_warns) = tag(toy.folder, "xt"), tag(old, "xt")
    assert new.bundle == raw.bundle
    assert new.confidence != raw.confidence
    assert (new_warns, raw_warns) == (False, True)
    assert tag(toy.folder, "xs") == tag(old, "xs")
    assert tag(toy.folder, "xs")[1]
