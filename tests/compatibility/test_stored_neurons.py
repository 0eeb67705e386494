"""Joint searches, numeric labels, cards, steering and circuits, as format 4 and later stored them."""

import json
import shutil

import numpy as np
import pytest

import probing
from probing.report.rows import read_token_scores
from service.client import Client
from tests.compatibility.test_stored_homes import holds
from tests.compatibility.write_home import HOMES
from tests.support.api import App, serving


@pytest.fixture(scope="module", params=sorted(HOMES.iterdir())[3:], ids=lambda archive: archive.stem)
def old(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    shutil.unpack_archive(request.param, folder / "home")
    app = App(folder)
    app.model = shutil.copytree(app.home / "model", app.data / "model")
    with serving(app.flask) as url:
        app.client = Client(url, quiet=True)
        app.named = {job.last_status.name: job for job in app.client.jobs()}
        yield app
    app.backend.close()


@pytest.mark.parametrize("name", ["joint", "numbers", "cards", "steering", "circuit"])
def test_an_outcome_opens_whole(old, name):
    job = old.named[name]
    stored = json.loads(old.backend.jobs.outcome(job.id))
    assert stored["results"]
    assert holds(job.results().model_dump(mode="json"), stored)


@pytest.mark.parametrize("name", ["joint", "numbers"])
def test_a_joint_result_keeps_its_probe_baselines_cards_and_scores(old, name, tmp_path):
    job = old.named[name]
    outcome = probing.load(job.download(tmp_path), model=old.model)
    (result,) = outcome.results
    read = probing.activations(
        ["the dogs"], model=old.model, site="mlp", layers="all", pooling="last", quiet=True
    )

    assert [read.names[dimension] for dimension in result.dimensions] == result.dimension_names
    assert [card.name for card in result.cards] == result.dimension_names
    assert list(outcome.predict(["the dogs"]).value) == pytest.approx(list(result.probe.predict(read.array)))
    assert np.any(result.dense_direction.weights)
    assert len(read_token_scores(job.artifact(f"{result.folder}/test_scores.csv").decode()).tokens) > 10
    assert old.client.paired_test(job, job)[0].test.k == len(result.dimensions)


def test_a_stored_result_steers_as_it_did(old):
    before = old.named["steering"].results()
    request = {"toward": "see", "strengths": [2], "max_new_tokens": 3, "model": old.model}
    job = old.client.steer(old.named["joint"], ["the dog"], **request)
    old.run(job.id)
    assert job.results().shift == pytest.approx(before.shift)
    assert job.results().results[1].generations == before.results[1].generations


@pytest.mark.parametrize("old", sorted(HOMES.iterdir())[6:], indirect=True, ids=lambda archive: archive.stem)
def test_the_kinds_that_came_with_format_7_open_whole_and_a_monitor_scores_as_it_did(old, tmp_path):
    for name in ("ablation", "monitor", "transfer", "answers", "pictures"):
        stored = json.loads(old.backend.jobs.outcome(old.named[name].id))
        assert holds(old.named[name].results().model_dump(mode="json"), stored)
    monitor = probing.load(old.named["monitor"].download(tmp_path) / "monitor.safetensors", model=old.model)
    before = [each.score for each in old.named["monitor"].results().texts]
    assert list(monitor.score(["a cat", "a dog the cats a dog"]).score) == pytest.approx(before, abs=1e-3)
