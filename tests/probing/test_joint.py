"""One search over every layer, on a real model whose telling neurons are known."""

import numpy as np
import pandas
import pytest

import probing
from probing.encoders import reader
from probing.encoders.cache import list_entries
from probing.encoders.hf import streaming
from probing.encoders.hf.runner import Runner
from probing.errors import DimprobeError
from probing.probe import prefilter
from tests.support.embedding import is_sample, set_pace
from tests.support.models import save_tiny_model
from tests.support.wide import save_wide_model

SHORTLIST = 200
WAYS = {"whole": (10**9, 10**9), "held": (0, 10**9), "streamed": (0, 0)}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_wide_model(tmp_path_factory.mktemp("wide"), layers=3, neurons=1500, examples=900)


@pytest.fixture(autouse=True)
def small_shortlist(tmp_path, monkeypatch):
    monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path / "cache"))
    for module in ("probing.probe.prefilter", "probing.encoders.reader"):
        monkeypatch.setattr(f"{module}.SHORTLIST", SHORTLIST)
    read_by("held", monkeypatch)


def read_by(way, monkeypatch):
    monkeypatch.setattr(reader, "KEPT_WHOLE_BYTES", WAYS[way][0])
    monkeypatch.setattr(reader, "HELD_BYTES", WAYS[way][1])


@pytest.fixture
def texts_run(monkeypatch):
    """How many texts each batch that reaches the model holds."""
    counts, read = [], Runner.read

    def recorded(runner, keywords, *rest):
        counts.extend([] if is_sample(keywords) else [len(keywords["input_ids"])])
        return read(runner, keywords, *rest)

    monkeypatch.setattr(Runner, "read", recorded)
    return counts


def search(wide, table=None, **fields):
    fields = {"preset": "neurons", "k": 4, "bootstrap": 0, "cards": False, "folds": 0, "quiet": True} | fields
    return probing.run(wide.table if table is None else table, model=wide.folder, **fields)


def test_every_way_of_reading_finds_the_planted_neurons_and_repeats_from_the_cache(
    wide, tmp_path, monkeypatch, texts_run
):
    found, sizes, passes = {}, {}, {}
    for way in WAYS:
        monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path / way))
        read_by(way, monkeypatch)
        (found[way],) = search(wide).results
        passes[way], sizes[way] = sum(texts_run), sum(entry.size for entry in list_entries())
        texts_run.clear()
        assert search(wide).results[0].curves == found[way].curves
        assert not texts_run

    result = found["whole"]
    assert sorted(result.dimension_names[:3]) == wide.planted
    assert sorted(result.dimension_layers[:3]) == [1, 2, 3]
    assert (result.widths, result.width, result.shortlist) == ({1: 1500, 2: 1500, 3: 1500}, 4500, SHORTLIST)
    for way in ("held", "streamed"):
        assert found[way].dimensions == result.dimensions
        assert found[way].curves.nmi == pytest.approx(result.curves.nmi, abs=1e-4)
        assert sizes[way] < sizes["whole"] / 4
    assert passes == {"whole": 900, "held": 900, "streamed": 900 + 900 - result.tokens["test"]}


def test_only_the_sample_and_the_labelled_texts_are_run(wide, monkeypatch, texts_run):
    read_by("streamed", monkeypatch)
    monkeypatch.setattr(prefilter, "_EXAMPLES", 300)
    table = wide.table.assign(label=wide.table.label.where(wide.table.index >= 200, "unwanted"))

    (result,) = search(wide, table, values=["a", "b"]).results

    assert sorted(result.dimension_names[:3]) == wide.planted
    assert sum(texts_run) == pytest.approx(700 + 300, abs=2)


def test_the_shortlist_has_not_seen_what_calibrates_or_scores_the_probe(tmp_path, monkeypatch):
    """Among this many independent columns, a few hundred examples of noise always seem to hold something."""
    monkeypatch.setattr(prefilter, "SHORTLIST", 20)  # So that the screen is the whole selection.
    generator, rows = np.random.default_rng(0), 600
    np.save(tmp_path / "noise.npy", generator.standard_normal((4, rows, 5000), np.float32))
    splits = np.repeat(["train", "dev", "test"], [160, 40, 400])
    table = pandas.DataFrame(
        {"text": [f"t{n}" for n in range(rows)], "label": ["a", "b"] * 300, "split": splits}
    )

    def score(table):
        (result,) = probing.run(table, model=tmp_path / "noise.npy", joint=True, k=20, quiet=True).results
        return result

    honest = score(table)
    assert abs(honest.curves.nmi[-1]) < 0.05
    flipped = table.assign(label=table.label.where(splits != "test", table.label.map({"a": "b", "b": "a"})))
    assert score(flipped).dimensions == honest.dimensions

    # The control: one screen for every fold makes the probe confident of noise.
    monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(reader, "passing", lambda shares: prefilter.passing(shares[[-1] * len(shares)]))
    assert score(table).curves.nmi[-1] < -0.2


@pytest.mark.parametrize("way", ["held", "streamed"])
def test_an_interrupted_search_goes_on_where_it_stopped(wide, way, monkeypatch, texts_run):
    read_by(way, monkeypatch)
    set_pace(monkeypatch, 100, 64, 16)
    batches = streaming.Stream._batches

    def failing(stream, texts):
        is_last_pass = way == "held" or stream.sites[0].columns
        if is_last_pass and texts[0] >= 600:
            raise KeyboardInterrupt
        return batches(stream, texts)

    with monkeypatch.context() as patch:
        patch.setattr(streaming.Stream, "_batches", failing)
        with pytest.raises(KeyboardInterrupt):
            search(wide)
    texts_run.clear()

    assert sorted(search(wide).results[0].dimension_names[:3]) == wide.planted
    assert sum(texts_run) <= 400


def test_the_checks_see_the_whole_model(wide):
    checks = {
        "controls": ["random_labels", "untrained"],
        "rankings": ["random", "probeless", "one_vs_rest", "linear"],
    }
    (result,) = search(
        wide, **checks, stability=2, dev_score=True, given_dimensions=["L2.mlp.0", wide.planted[0], 4499]
    ).results

    assert result.curves.nmi[-1] > 0.4
    assert result.dev_nmi > 0.3
    assert abs(result.controls["random_labels"].curves.nmi[-1]) < 0.05
    assert abs(result.controls["untrained"].curves.nmi[-1]) < 0.05
    assert abs(result.rankings["random"].curves.nmi[-1]) < 0.05
    assert set(result.rankings["one_vs_rest"].dimensions[:3]) == set(result.dimensions[:3])
    assert result.rankings["given"].dimensions == [1500, 7, 4499]
    assert result.stability.frequency[:3] == [1, 1, 1]


def test_a_saved_joint_probe_predicts_from_its_neurons_alone(wide, tmp_path):
    outcome = search(wide, plot_pairs=[("L1.mlp.3", wide.planted[2])])
    loaded = probing.load(outcome.save(tmp_path / "out"))
    texts = wide.table.text[:200].tolist()
    read = probing.activations(texts, model=wide.folder, site="mlp", layers="all", quiet=True)

    predicted = loaded.predict(texts)

    (result,) = loaded.results
    assert [read.names[dimension] for dimension in result.dimensions] == result.dimension_names
    assert predicted.p_a.to_numpy() == pytest.approx(result.probe.predict_proba(read.array)[:, 0], abs=1e-5)
    assert (predicted.value == wide.table.label[:200]).mean() > 0.8


@pytest.mark.parametrize("site", ["residual", "mlp", "attention"])
def test_activations_are_the_layers_side_by_side(tmp_path, site):
    model = save_tiny_model(tmp_path / "bert")
    table = pandas.DataFrame({"text": [f"the dog sees {n}" for n in range(30)], "mood": ["glad", "sad"] * 15})

    def read(**fields):
        return probing.activations(table, model=model, site=site, quiet=True, **fields)

    both, alone = read(layers=[1, 3]), [read(layers=layer) for layer in (1, 3)]
    assert np.array_equal(both.array, np.hstack([each.array for each in alone]))
    assert both.names == alone[0].names + alone[1].names
    assert both.examples[["text", "mood"]].equals(table)
    some = read(layers=[1, 3], dimensions=[both.names[-1], 2])
    assert some.names == [both.names[-1], both.names[2]]
    assert some.array == pytest.approx(both.array[:, [-1, 2]], abs=1e-6)


def test_a_joint_search_of_one_layer_is_the_search_of_that_layer(wide):
    joint, plain = (search(wide, layers=[2], joint=joint).results[0] for joint in (True, False))
    assert joint.model_dump() == plain.model_dump()


def test_a_study_compares_joint_searches_by_address(wide, tmp_path):
    halves = {"first": wide.table[:450], "second": wide.table[450:]}
    study = probing.study(
        datasets=halves, model=wide.folder, preset="neurons", k=3, transfer=True, quiet=True
    )

    ((pair,),) = (family.pairs for family in study.summary.overlaps)
    assert (pair.shared, pair.significant) == (3, True)
    assert pair.expected == pytest.approx(9 / 4500)
    assert [(each.source, each.target) for each in study.summary.transfers] == [
        ("second", "first"),
        ("first", "second"),
    ]
    for transfer in study.summary.transfers:
        assert transfer.unchanged.mean > 0.3 > 0.1 > transfer.random.mean
    assert set(study.to_dataframe().dimension_name) == set(wide.planted)
    assert "1–3" in (study.save(tmp_path / "study") / "report.html").read_text()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"given_dimensions": ["L4.mlp.1"]},
            "L4.mlp.1, but the dimensions read are L1.mlp.0 to L3.mlp.1499",
        ),
        ({"given_dimensions": [4500]}, "dimensions 0 to 4499"),
        ({"given_dimensions": [3, "L1.mlp.3"]}, "both its number and its name"),
        ({"plot_pairs": [("L1.mlp.1", "L2.mlp.1")], "joint": False}, "in different layers. Add joint"),
        ({"rankings": ["rotation"]}, "keeps only a shortlist"),
    ],
)
def test_refusals(wide, fields, message):
    with pytest.raises(DimprobeError, match=message):
        search(wide, **fields)
