import re

import pytest

from probing.errors import DimprobeError
from service.launch.stack import _check_exposure
from tasks.config import Config
from tests.support.api import assert_problem
from tests.support.secrets import BEARER, TOKEN


def test_every_route_but_health_and_docs_needs_it(app):
    open_routes = set()
    for rule in app.flask.url_map.iter_rules():
        for method in rule.methods - {"HEAD", "OPTIONS"}:
            response = app.stranger.open(re.sub("<.*?>", "x", rule.rule), method=method)
            if response.status_code == 401:
                assert response.headers["WWW-Authenticate"] == "Bearer"
            else:
                open_routes.add(rule.rule.split("/")[1])
    assert open_routes == {"", "healthz", "readyz", "openapi.json", "docs", "static"}


def test_only_the_whole_token_is_accepted(app):
    for offer in ("Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN, "Bearer é"):
        response = app.get("/probes", headers={"Authorization": offer})
        assert_problem(response, 401, "DIMPROBE_TOKEN", field="Authorization")
    elsewhere = {"headers": {**BEARER, "Host": "lab.example"}, "environ_base": {"REMOTE_ADDR": "192.0.2.7"}}
    assert app.get("/probes", **elsewhere).status_code == 200


def test_a_password_that_mlflow_would_refuse_is_refused_at_once(make_app):
    with pytest.raises(DimprobeError, match=r"DIMPROBE_MLFLOW_PASSWORD: .* 12 characters"):
        make_app(DIMPROBE_MLFLOW_PASSWORD="too short")


def test_a_signed_link_opens_one_file_for_a_while(app, monkeypatch):
    job_id = app.submit()
    lease = app.backend.leases.claim(job_id, "test")[1]
    (files := app.backend.scratch / "files").mkdir()
    for name in ("é 1.html", "other.csv"):
        (files / name).write_text(name, encoding="utf-8")
    app.backend.artifacts.save(lease, files)
    app.backend.leases.succeed(lease, "{}")

    link = app.get(f"/probes/{job_id}/artifacts").json["links"]["é 1.html"]
    assert app.stranger.get(link).text == "é 1.html"
    query = link.partition("?")[2]
    for route in (f"/probes/{job_id}/artifacts/other.csv", f"/probes/{job_id}/artifacts", "/jobs"):
        assert_problem(app.stranger.get(f"/api/v1{route}?{query}"), 401, field="signature")
    assert app.stranger.delete(link).status_code == 401
    monkeypatch.setattr("service.api.routing.LINK_SECONDS", -1)
    assert_problem(app.stranger.get(link), 401, "expired", field="signature")


def test_a_short_token_is_refused_beyond_loopback():
    with pytest.raises(DimprobeError, match="16 characters"):
        _check_exposure(Config(token="short"), "192.0.2.7")
