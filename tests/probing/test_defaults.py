"""What a request gets when it names nothing, and how its answer is put."""

import inspect
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import probing
from probing.errors import DimprobeError
from probing.report.verdict import verdict
from probing.schema.curves import Intervals
from probing.schema.fields import parse_settings
from probing.schema.probe_request import ProbeSettings
from probing.studies.request import StudySettings
from service.client import Client
from tests.support.models import save_tiny_model
from tests.support.planted import curves_of, result_of
from tests.support.stack import tiny_request


def searched(settings):
    return settings.site, settings.layers, settings.joint, settings.k


def test_a_request_that_names_no_place_is_the_neurons_preset():
    plain, preset = ProbeSettings(dataset="sample"), ProbeSettings(dataset="sample", preset="neurons")
    assert plain.model_dump(exclude={"preset"}) == preset.model_dump(exclude={"preset"})
    (member,) = StudySettings(datasets=["sample"]).members()
    assert searched(plain) == searched(member) == ("mlp", "all", True, 20)


@pytest.mark.parametrize(
    ("named", "expected"),
    [
        ({"layers": [3]}, (None, [3], False, 50)),
        ({"site": "attention"}, ("attention", "last", False, 50)),
        ({"preset": "paper"}, (None, "last", False, 50)),
    ],
)
def test_a_named_place_and_the_papers_preset_search_there_alone(named, expected):
    assert searched(ProbeSettings(dataset="sample", **named)) == expected


def test_a_model_is_searched_in_all_its_neurons_and_a_source_without_any_in_all_its_layers(tmp_path):
    small = {"k": 2, "bootstrap": 0, "quiet": True}
    (result,) = probing.run(
        "sample", model=save_tiny_model(tmp_path / "m"), attributes="Tense", **small
    ).results
    assert (result.site, list(result.widths), list(result.baselines)) == ("mlp", [1, 2, 3], ["dense", "text"])

    request = tiny_request(tmp_path)
    vectors = np.load(request["model"])
    np.save(request["model"], np.stack([vectors[::-1], vectors]))
    (result,) = probing.run(request["dataset"], model=request["model"], min_types=5, **small).results
    assert (list(result.widths), result.dimension_layers[0]) == ([0, 1], 1)


@pytest.mark.parametrize(
    ("request_", "advice"),
    [
        ({"dataset": "sample", "estimator": "crossfit"}, "Use blend"),
        ({"dataset": "sample", "estimator": "student"}, "Use blend"),
        ({"dataset": "sample", "estimator": "pooled"}, "Use blend"),
        ({"dataset": "sample", "weights_type": "bfloat16"}, "weights_type.*removed.*precision"),
        ({"treebank": "sample"}, "treebank.*removed.*dataset"),
    ],
)
def test_a_removed_option_names_its_replacement_and_a_stored_one_is_migrated(request_, advice):
    with pytest.raises(DimprobeError, match=advice):
        parse_settings(ProbeSettings, request_)
    stored = parse_settings(ProbeSettings, request_ | {"layers": "last"}, stored=True)
    assert (stored.dataset, stored.estimator, stored.joint) == ("sample", "blend", False)


@pytest.mark.parametrize(
    ("nmi", "low", "sentence"),
    [
        ([0.94, 0.95, 0.96], 0.9, "One neuron, L9.mlp.0, gives NMI 0.94; 2 more add 0.02."),
        ([0.3, 0.6, 0.6], 0.5, "2 neurons, led by L9.mlp.0, give NMI 0.60; 1 more adds nothing."),
        ([0.1, 0.3, 0.6], 0.5, "3 neurons, led by L9.mlp.0, give NMI 0.60; the first alone gives 0.10."),
        (
            [0.02, 0.02, 0.02],
            -0.1,
            "3 neurons, led by L9.mlp.0, give NMI 0.02, which is not clearly above chance.",
        ),
    ],
)
def test_the_verdict_says_how_few_neurons_suffice_and_names_the_first(nmi, low, sentence):
    intervals = Intervals(low=curves_of([low] * 3), high=curves_of([1.0] * 3), resamples=9)
    names = [f"L9.mlp.{index}" for index in range(3)]
    assert verdict(result_of(nmi, site="mlp", dimension_names=names, intervals=intervals)) == sentence


def test_the_verdict_leads_the_text_the_notebook_the_json_and_the_report(tmp_path):
    request = tiny_request(tmp_path)
    outcome = probing.run(request.pop("dataset"), **request, quiet=True)
    sentence = verdict(outcome.results[0])
    assert str(outcome).splitlines()[0] == outcome.model_dump()["verdict"] == sentence
    report = (outcome.save(tmp_path / "out") / "report.html").read_text()
    for page in (outcome._repr_html_(), report):
        assert 0 <= page.find(sentence) < min(page.index("<table"), page.index("<img"))
    assert "LBNMI" not in str(outcome)


@pytest.mark.parametrize(
    "function", [probing.run, probing.study, probing.patch, probing.activations, Client.submit]
)
def test_help_shows_and_explains_every_argument(function):
    parameters = inspect.signature(function).parameters
    assert {"layers", "site", "device"} <= set(parameters)
    documented = re.findall(r"^    (\w+): \S", inspect.getdoc(function), re.MULTILINE)
    assert set(parameters) - {"self"} == set(documented)


def test_the_stubs_for_editors_are_up_to_date():
    stubs = runpy.run_path(str(Path(__file__).parents[2] / ".ci/stubs.py"))["stubs"]()
    assert [path for path, text in stubs.items() if path.read_text() != text] == [], "Run `make stubs`."
