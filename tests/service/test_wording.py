"""What the service says suits somebody who came by HTTP or in a browser."""

import json
from urllib.parse import parse_qs

import numpy as np
import pandas
import pytest

from service.api.routing import in_api_words
from service.client import Client
from tasks.queue.tracker import Tracker
from tests.support.api import App, serving


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    app, generator = App(tmp_path_factory.mktemp("lab")), np.random.default_rng(0)
    np.save(app.data / "vectors.npy", vectors := generator.standard_normal((100, 4)))
    rows = pandas.DataFrame(
        {
            "text": [f"text number {each}" for each in range(100)],
            "size": vectors[:, 0],
            "sign": vectors[:, 1] > 0,
        }
    )
    with serving(app.flask) as url:
        app.client = Client(url, quiet=True)
        app.probe = app.client.submit(
            rows, model=app.data / "vectors.npy", label_columns=["size", "sign"], layers=[0], k=1
        )
        app.run(app.probe.id)
        yield app
    app.backend.close()


def test_a_report_advises_on_fields(lab):
    report = lab.probe.artifact("report.html").decode()
    assert "add label_type class" in report
    assert " --" not in report


def test_an_error_names_the_field_that_its_kind_of_job_has(lab):
    with lab.flask.test_request_context():
        assert [in_api_words("Give --layer.", kind) for kind in ("probe", "steer")] == [
            "Give layers.",
            "Give layer.",
        ]


def test_the_curves_link_draws_classes_and_numbers(lab):
    Tracker(lab.backend).catch_up(lab.probe.id)
    query = parse_qs(lab.backend.jobs.get(lab.probe.id).curves_link("http://mlflow").partition("?")[2])
    assert sorted(json.loads(*query["plot_metric_keys"])) == ["nmi", "r2"]


def test_an_expired_link_says_so_in_words(lab, monkeypatch):
    link = lab.probe.status().report_url
    monkeypatch.setattr("service.api.routing.LINK_SECONDS", -1)
    response = lab.flask.test_client().get(
        link, headers={"Accept": "text/html,application/xml;q=0.9,*/*;q=0.8"}
    )
    assert (response.status_code, response.mimetype) == (401, "text/plain")
    assert response.text.startswith("This link has expired")
