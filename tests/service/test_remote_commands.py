"""The commands that work through the API."""

import json

from tasks.table.job_store import Position
from tests.support.stack import TELLING_DIMENSION, tiny_request


def test_submit_status_cancel_and_retry(app, url, dimprobe, tmp_path, monkeypatch):
    monkeypatch.setenv("DIMPROBE_URL", url)
    command = ["submit", tiny_request(tmp_path)["dataset"], "--preset", "paper", "--idempotency-key", "één"]
    job_id = dimprobe(*command).stdout.strip()
    status = json.loads(dimprobe(*command, "--json").stdout)
    assert (status["id"], status["settings"]["estimator"]) == (job_id, "map")
    assert status["dataset"].startswith("upload-")
    assert " tiny " in dimprobe("status").stdout

    assert "No worker is running" in dimprobe("status", job_id).stdout
    assert "cancelled" in dimprobe("cancel", job_id).stdout
    assert job_id in dimprobe("status", "--state", "cancelled").stdout
    assert json.loads(dimprobe("retry", job_id, "--json").stdout)["state"] == "queued"
    assert json.loads(dimprobe("status", "--state", "cancelled", "--json").stdout) == {"items": []}

    app.fail(job_id, "Nothing is eligible.")
    for arguments in (["results", job_id], ["results", job_id, "--wait", "--json"]):
        done = dimprobe(*arguments)
        assert (done.exit_code, done.stdout) == (2, "")
        assert "Nothing is eligible." in done.stderr


def test_a_running_jobs_stage_is_shown_in_words(app, url, dimprobe):
    job_id = app.submit()
    _, lease = app.backend.leases.claim(job_id, "worker")
    app.backend.leases.renew(lease, Position("embedding", 1, 4))
    assert "running the model (25%)" in dimprobe("status", job_id, "--url", url).stdout


def test_an_upload_can_be_inspected_beside_the_service(app, url, dimprobe, tmp_path, monkeypatch):
    monkeypatch.setenv("DIMPROBE_HOME", str(app.home))
    status = json.loads(dimprobe("submit", tiny_request(tmp_path)["dataset"], "--url", url, "--json").stdout)
    assert "Eligible: Number" in dimprobe("inspect", status["dataset"], "--min-types", 5).stdout


def test_results_as_a_table_json_csv_or_files(finished, dimprobe, tmp_path):
    command = ["results", finished.good, "--url", finished.url]
    [result] = json.loads(dimprobe(*command, "--json").stdout)["results"]
    assert result["dimensions"][0] == TELLING_DIMENSION
    assert (
        dimprobe(*command, "--csv").stdout_bytes
        == finished.get(f"/probes/{finished.good}/results?format=csv").data
    )
    assert f"{result['curves']['lbnmi'][-1]:.3f}" in dimprobe(*command, "--out", tmp_path).stdout
    assert json.loads((tmp_path / result["folder"] / "result.json").read_text()) == result


def test_an_unknown_job_is_an_error(finished, dimprobe):
    for name in ("status", "results", "cancel", "retry"):
        done = dimprobe(name, "abc", "--url", finished.url)
        assert (done.exit_code, done.stderr.count("There is no job 'abc'")) == (2, 1)
