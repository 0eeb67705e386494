import re

import pytest

from probing.errors import DimprobeError
from tests.support.api import assert_problem

TOKEN = "a-token-of-this-test-only"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


def test_with_a_token_every_route_but_health_and_docs_needs_it(make_app):
    app = make_app(DIMPROBE_TOKEN=TOKEN)
    open_routes = set()
    for rule in app.flask.url_map.iter_rules():
        for method in rule.methods - {"HEAD", "OPTIONS"}:
            response = app.http.open(re.sub("<.*?>", "x", rule.rule), method=method)
            if response.status_code == 401:
                assert response.headers["WWW-Authenticate"] == "Bearer"
            else:
                open_routes.add(rule.rule.split("/")[1])
    assert open_routes == {"", "healthz", "readyz", "openapi.json", "docs", "static"}


def test_only_the_whole_token_is_accepted(make_app):
    app = make_app(DIMPROBE_TOKEN=TOKEN)
    for offer in ("Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN, "Bearer é"):
        response = app.get("/probes", headers={"Authorization": offer})
        assert_problem(response, 401, "DIMPROBE_TOKEN", field="Authorization")
    elsewhere = {"headers": {**BEARER, "Host": "lab.example"}, "environ_base": {"REMOTE_ADDR": "192.0.2.7"}}
    assert app.get("/probes", **elsewhere).status_code == 200


@pytest.mark.parametrize("host", ["localhost", "localhost:8000", "127.0.0.1:8000", "[::1]:8000"])
def test_without_a_token_loopback_names_are_let_in(idle_app, host):
    assert idle_app.get("/probes", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize(
    "host",
    [
        "site.example",
        "localhost.site.example",
        "127.0.0.1.site.example",
        "localhost@site.example",
        "[",
        "[1:]",
    ],
)
def test_without_a_token_other_host_names_are_refused(idle_app, host):
    response = idle_app.get("/probes", environ_overrides={"HTTP_HOST": host})
    assert_problem(response, 403, "DIMPROBE_TOKEN", field="Host")


def test_without_a_token_other_machines_are_refused_even_through_a_proxy(idle_app):
    assert_problem(idle_app.get("/probes", environ_base={"REMOTE_ADDR": "192.0.2.7"}), 403, "own machine")
    assert_problem(idle_app.get("/probes", headers={"X-Forwarded-For": "192.0.2.7"}), 403, "own machine")


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://site.example"},
        {"Origin": "http://localhost:5001"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_without_a_token_other_sites_cannot_post(idle_app, headers):
    for route in ("/probes", "/datasets", "/probes/x/cancel"):
        assert_problem(idle_app.post(route, {"dataset": "sample"}, headers=headers), 403, field="Origin")


def test_the_docs_page_can_post_to_its_own_origin(app):
    headers = {"Origin": "http://localhost", "Sec-Fetch-Site": "same-origin"}
    assert app.post("/probes", {"dataset": "sample"}, headers=headers).status_code == 202


def test_a_password_that_mlflow_would_refuse_is_refused_at_once(make_app):
    with pytest.raises(DimprobeError, match=r"DIMPROBE_MLFLOW_PASSWORD: .* 12 characters"):
        make_app(DIMPROBE_MLFLOW_PASSWORD="too short")


def test_a_signed_link_opens_one_file_for_a_while(make_app, monkeypatch):
    app, token = (
        make_app(DIMPROBE_TOKEN="the-token-of-this-test"),
        {"Authorization": "Bearer the-token-of-this-test"},
    )
    job_id = app.post("/probes", {"dataset": "sample"}, headers=token).json["id"]
    lease = app.backend.leases.claim(job_id, "test")[1]
    (files := app.backend.scratch / "files").mkdir()
    for name in ("é 1.html", "other.csv"):
        (files / name).write_text(name, encoding="utf-8")
    app.backend.artifacts.save(lease, files)
    app.backend.leases.succeed(lease, "{}")

    link = app.get(f"/probes/{job_id}/artifacts", headers=token).json["links"]["é 1.html"]
    assert app.http.get(link).text == "é 1.html"
    query = link.partition("?")[2]
    for route in (f"/probes/{job_id}/artifacts/other.csv", f"/probes/{job_id}/artifacts", "/jobs"):
        assert_problem(app.get(f"{route}?{query}"), 401, field="signature")
    assert app.http.delete(link).status_code == 401
    monkeypatch.setattr("service.api.routing.LINK_SECONDS", -1)
    assert_problem(app.http.get(link), 401, "expired", field="signature")
