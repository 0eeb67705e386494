import csv
import io
import logging

import pytest

from tests.support.api import assert_problem
from tests.support.stack import TELLING_DIMENSION

KINDS = [("/probes", {"dataset": "sample"}), ("/studies", {"datasets": ["sample"]})]


@pytest.mark.parametrize(("route", "request_"), KINDS)
def test_a_job_is_accepted_cancelled_and_queued_again(app, route, request_):
    accepted = app.post(route, {**request_, "preset": "paper"})
    assert accepted.status_code == 202
    job = f"{route}/{accepted.json['id']}"
    assert accepted.headers["Location"] == f"/api/v1{job}"
    status = app.get(job).json
    assert (status["state"], status["attempts"], status["settings"]["schema"]) == ("queued", 0, "unimorph")
    assert "No worker is running" in status["waiting"]
    assert_problem(app.get(f"{job}/results"), 409, "queued")
    assert_problem(app.post(f"{job}/retry"), 409, "still queued")

    for _ in range(2):
        assert app.post(f"{job}/cancel").json["state"] == "cancelled"
    again = app.post(f"{job}/retry")
    assert (again.status_code, again.json["state"]) == (202, "queued")


@pytest.mark.parametrize(("route", "request_"), KINDS)
def test_one_key_makes_one_job(app, route, request_):
    key = {"headers": {"Idempotency-Key": "mine"}}
    assert app.post(route, request_, **key).json["id"] == app.post(route, request_, **key).json["id"]
    assert_problem(
        app.post(route, {**request_, "k": 3}, **key), 422, "different request", field="Idempotency-Key"
    )
    assert len(app.get(route).json["items"]) == 1


def test_lists_are_filtered_and_paged(app):
    ids = [app.submit(dataset="sample", model=f"lab/model-{number % 2}") for number in range(5)]
    app.fail(ids[0], "No such attribute.", "attributes")
    study = app.submit("/studies", datasets=["sample"], models=["lab/a", "lab/b"])

    def listed(route):
        return [job["id"] for job in app.get(route).json["items"]]

    assert listed("/probes?model=lab/model-1") == [ids[3], ids[1]]
    assert listed("/studies") == [study]
    assert len(listed(f"/probes?parent_id={study}")) == 2
    assert app.get(f"/jobs/{study}").json["members"] == {"queued": 2}
    [failed] = app.get("/probes?state=failed").json["items"]
    assert (failed["id"], failed["error"], failed["error_field"]) == (
        ids[0],
        "No such attribute.",
        "attributes",
    )

    cursor = app.get("/jobs?limit=4").json["next_cursor"]
    app.submit()
    assert listed(f"/jobs?cursor={cursor}") == ids[3::-1]
    assert_problem(app.get(f"/probes/{study}"), 404, "study")


def test_results_come_as_json_or_csv(finished):
    route = f"/probes/{finished.good}/results"
    [result] = finished.get(route, headers={"Accept": "*/*"}).json["results"]
    assert result["dimensions"][0] == TELLING_DIMENSION
    for table in (finished.get(f"{route}?format=csv"), finished.get(route, headers={"Accept": "text/csv"})):
        assert table.mimetype == "text/csv"
        rows = list(csv.DictReader(io.StringIO(table.text)))
        assert [float(row["nmi"]) for row in rows] == result["curves"]["nmi"]


def test_artifacts_are_sandboxed_and_only_the_jobs_own(finished):
    route = f"/probes/{finished.good}/artifacts"
    names = finished.get(route).json["items"]
    figure = next(name for name in names if name.endswith("/curves.png"))
    with finished.get(f"{route}/{figure}") as response:
        assert (response.mimetype, response.data[:4]) == ("image/png", b"\x89PNG")
    with finished.get(f"{route}/report.html") as response:
        assert response.headers["Content-Security-Policy"].startswith("sandbox allow-downloads;")
        assert response.headers["X-Content-Type-Options"] == "nosniff"
    for name in ("../../../jobs.db", "..%2F..%2F..%2Fjobs.db", "nothing.png"):
        assert_problem(finished.get(f"{route}/{name}"), 404, "report.html")


def test_a_finished_job_cannot_be_cancelled(finished):
    assert_problem(finished.post(f"/probes/{finished.good}/cancel"), 409, "already succeeded")


def test_readyz_names_what_is_down(app):
    response = app.http.get("/readyz")
    assert (response.status_code, response.json["down"]) == (503, ["workers"])
    app.backend.roster.sign_in("test", ["cpu"])
    assert app.http.get("/readyz").status_code == 200


def test_requests_are_logged_with_the_jobs_id(app, caplog):
    caplog.set_level(logging.INFO, "service")
    job_id = app.submit()
    app.get(f"/probes/{job_id}")
    app.post(f"/probes/{job_id}/cancel")
    logged = [(record.status, record.job_id) for record in caplog.records if record.name == "service.api.app"]
    assert logged == [(202, job_id), (200, job_id)]


def test_a_workers_routes_need_the_jobs_lease(app):
    job_id = app.submit()
    app.backend.leases.claim(job_id, "test")
    guess = {"headers": {"Dimprobe-Lease": "guess"}}
    assert_problem(app.http.put(f"/internal/jobs/{job_id}/files", **guess), 409, "lease")
    assert_problem(app.http.get(f"/internal/jobs/{job_id}/inputs/{job_id}", **guess), 409, "lease")
