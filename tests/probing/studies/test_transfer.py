"""Transfer and sharing between datasets whose words have vectors with a known signal."""

import numpy as np
import pandas
import pytest

import probing
from probing.errors import DimprobeError
from probing.stats.aggregates import Estimate, mean_of
from tests.support.planted import WIDTH, text_in, write_vectors


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    generator, labels = np.random.default_rng(0), np.arange(1200) % 2
    vectors = generator.standard_normal((1200, WIDTH))
    vectors[:, :3] += 1.5 * labels[:, None]
    words = [f"w{number}" for number in range(1200)]
    model = write_vectors(
        tmp_path_factory.mktemp("model") / "model.vec", dict(zip(words, vectors, strict=True))
    )

    def table(part, labels):
        return pandas.DataFrame({"text": words, "label": np.array(["a", "b"])[labels]})[part]

    noise = generator.integers(2, size=1200)
    return model, {
        "first": table(slice(600), labels),
        "flipped": table(slice(600, None), 1 - labels),
        "noise": table(slice(600), noise),
        "copy": table(slice(598), noise),
    }


def study(data, *names, **fields):
    model, tables = data
    return probing.study(
        datasets={name: tables[name] for name in names}, model=model, k=3, quiet=True, **fields
    )


def test_a_study_shows_a_label_that_inverts(data, tmp_path):
    outcome = study(data, "first", "flipped", transfer=True)
    for transfer in outcome.summary.transfers:
        assert transfer.further["auroc"]["unchanged"].high < 0.5 < transfer.further["auroc"]["refitted"].low
    assert "AUROC of each dataset's probe, unchanged" in str(outcome)
    folder = outcome.save(tmp_path)
    assert pandas.read_csv(folder / "transfer.csv").unchanged_auroc.max() < 0.1
    assert "AUROC" in text_in(outcome.figures()["figures/pairs_label.pdf"])


def test_near_duplicates_share_nothing_where_nothing_is_encoded(data):
    model, tables = data
    split = np.resize(["train", "train", "train", "dev", "test"], 600)
    copies = {name: tables[name].assign(split=split[: len(tables[name])]) for name in ("noise", "copy")}
    outcome = study((model, copies), "noise", "copy")
    ((pair,),) = (family.pairs for family in outcome.summary.overlaps)
    assert (pair.p_holm < 0.05, pair.significant) == (True, False)
    assert "next to nothing" in str(outcome)


def test_an_outcome_is_scored_on_a_second_dataset(data):
    model, tables = data
    outcome = probing.run(tables["first"], model=model, k=3, quiet=True)
    other = tables["flipped"].assign(label=lambda rows: rows.label.mask(rows.index >= 1170, "c"))
    own, moved = outcome.transfer(other).itertuples()
    assert own.auroc == outcome.results[0].curves.auroc[-1]
    assert (moved.examples, moved.left_out) == (570, 30)
    assert moved.auroc_low < 0.033 < moved.auroc_high < 0.1  # Φ(−1.5 √3 / √2)
    with pytest.raises(DimprobeError, match="At least two must be the same"):
        outcome.transfer(other.assign(label=other.label.str.upper()))


def test_two_seeds_far_apart_stay_within_the_range_of_a_score():
    mean = mean_of([Estimate(mean=0.36, low=0.2, high=0.5), Estimate(mean=0.56, low=0.4, high=0.7)])
    assert (mean.low, mean.high) == (0, 1)
