"""What the service says when it is asked too much, or has no room."""

import io
from pathlib import Path

import pytest

from tests.support.api import assert_problem
from tests.support.stack import tiny_request

needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="writes to Linux's /dev/full")


def fill_the_disk(*_, **__):
    Path("/dev/full").write_bytes(b"more")


@pytest.mark.parametrize(
    "unknown", [{f"k{n}": 0 for n in range(70_000)}, {"k" * 900_000: 0}], ids=["many", "long"]
)
def test_a_megabyte_of_unknown_keys_gets_a_short_answer(idle_app, unknown):
    response = idle_app.post("/probes", {"dataset": "sample", **unknown})
    assert (response.status_code, "no such option" in response.json["detail"]) == (422, True)
    assert len(response.data) < 10_000


def test_advice_names_fields_and_not_options(app):
    job_id = app.submit()
    app.fail(job_id, "Lower --min-types, give --attribute, or use `dimprobe run --min-types 1`. No --such.")
    advice = "Lower min_types, give attributes, or use `dimprobe run --min-types 1`. No --such."
    assert app.get(f"/probes/{job_id}").json["error"] == advice
    assert_problem(app.get(f"/probes/{job_id}/results"), 409, advice)


@needs_full_device
def test_an_upload_to_a_full_disk_says_so_and_leaves_nothing(app, monkeypatch):
    monkeypatch.setattr("tasks.storage.inputs.upload_id_of", fill_the_disk)
    response = app.post("/datasets", data={"files": (io.BytesIO(b"text"), "a.txt")})
    assert_problem(response, 507, "disk is full")
    assert app.backend.uploads.all() == list(app.backend.scratch.iterdir()) == []


@needs_full_device
def test_a_run_on_a_full_disk_exits_1(dimprobe, tmp_path, monkeypatch):
    monkeypatch.setenv("DIMPROBE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("probing.checks.finding.Finding.write", fill_the_disk)
    request = tiny_request(tmp_path)
    done = dimprobe("run", request["dataset"], "--model", request["model"], "--min-types", 5, "-k", 2)
    assert (done.exit_code, "disk is full" in done.stderr) == (1, True)
