"""Local jobs and the service's are one history, which can be searched, repeated and thinned."""

import json
import os
import re
import shutil
import subprocess
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import requests
from mlflow.entities import ViewType
from sqlalchemy import update

from probing.errors import DimprobeError
from probing.schema.probe_request import ProbeSettings
from service.client import Client, ServiceError
from tasks.planning import plan
from tasks.queue.tracker import Tracker
from tasks.table.database import jobs
from tasks.tracking.runs import prepare_store
from tasks.worker.local import run_locally
from tests.support.api import assert_problem
from tests.support.circuit import agreement_pairs, save_circuit
from tests.support.jobs import runs_of
from tests.support.stack import tiny_request


@pytest.fixture
def app(make_app, tracking_uri, monkeypatch, tmp_path):
    """Commands share its home folder, and do not know its address."""
    tracking = {"MLFLOW_TRACKING_URI": tracking_uri, "MLFLOW_EXPERIMENT_NAME": str(tmp_path)}
    app = make_app(**tracking)
    for name, value in {"DIMPROBE_HOME": str(app.home), **tracking}.items():
        monkeypatch.setenv(name, value)
    return app


@pytest.fixture
def client(url):
    return Client(url, quiet=True)


def test_a_local_run_is_found_repeated_and_deleted_with_no_server(
    app, client, dimprobe, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    vectors = tiny_request(tmp_path)["model"]
    small = ["--min-types", 5, "-k", 3, "--bootstrap", 0, "--estimator", "blend"]
    done = dimprobe(
        "run", "tiny", "--model", vectors, *small, "--name", "first", "--tag", "paper=a=1", "--json"
    )
    job_id, (result,) = re.search(r"Job: (\w+)", done.stderr)[1], json.loads(done.stdout)["results"]
    packages = {name: version(name) for name in ("dimprobe", "torch", "transformers")}
    assert packages.items() < result["software"].items()
    head = subprocess.run(
        ["git", "rev-parse", "HEAD"], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert (result["software"]["commit"] or "").removesuffix("-dirty") == head.stdout.strip()

    assert json.loads(dimprobe("results", job_id, "--json", "--out", "copy").stdout) == json.loads(
        done.stdout
    )
    assert job_id in dimprobe("status", "--name", "first", "--tag", "paper=a=1", "--dataset", "tiny").stdout
    assert job_id not in dimprobe("status", "--tag", "paper=b").stdout
    assert [(job.id, job.last_status.local) for job in client.jobs()] == [(job_id, True)]
    mlflow = prepare_store(app.backend.config)
    (parent,), (child,) = runs_of(mlflow, job_id)
    assert (parent.info.run_name, child.info.run_name) == ("first", "first · Number")
    assert parent.data.tags["paper"] == child.data.tags["paper"] == "a=1"

    assert "Nothing has changed" in dimprobe("rerun", "copy").stderr
    monkeypatch.chdir(app.data)
    np.save(vectors, np.load(vectors)[:, ::-1])
    said = dimprobe("rerun", job_id).stderr
    assert ("weights changed" in said, "the selection differs" in said, "The data" in said) == (
        True,
        True,
        False,
    )
    assert [job.last_status.rerun_of for job in client.jobs(tags={"paper": "a=1"})] == [job_id, None]

    assert dimprobe("compare", job_id, next(client.jobs()).id).exit_code == 0

    files = [app.home / "jobs" / job_id, Path(child.info.artifact_uri.removeprefix("file://"))]
    assert "Would delete 1" in dimprobe("delete", job_id, "--dry-run").stdout
    assert all(map(Path.exists, files))
    assert "Deleted 1" in dimprobe("delete", job_id).stdout
    assert not any(map(Path.exists, files))
    deleted = mlflow.search_runs([parent.info.experiment_id], run_view_type=ViewType.DELETED_ONLY)
    assert {run.info.run_id for run in deleted} == {parent.info.run_id, child.info.run_id}
    assert {run.info.run_name for run in deleted} == {"Deleted: first", "Deleted: first · Number"}
    assert "There is no job" in dimprobe("status", job_id).stderr


def test_a_study_is_found_by_its_datasets_and_repeated_from_its_folder(
    app, client, dimprobe, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    vectors = tiny_request(tmp_path)["model"]
    Path("s.toml").write_text(
        f'datasets = ["tiny"]\nmodels = ["{vectors}"]\nmin_types = 5\nk = 2\nbootstrap = 0'
    )
    study = re.search(r"Job: (\w+)", dimprobe("study", "s.toml", "--out", "out").stderr)[1]
    for wanted, found in (
        ({"dataset": "tiny"}, [study]),
        ({"model": "tiny.npy"}, [study]),
        ({"dataset": "no"}, []),
    ):
        assert [job.id for job in client.jobs("study", **wanted)] == found
    assert [job.last_status.parent_id for job in client.jobs(dataset="tiny")] == [study]
    assert "is a study's" in dimprobe("apply", "out", "s.toml").stderr

    np.save(vectors, np.load(vectors)[:, ::-1])
    assert "weights changed" in dimprobe("rerun", "out").stderr
    assert "is not a folder that" in dimprobe("rerun", "tiny").stderr


def test_patching_is_repeated_from_its_folder(app, dimprobe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agreement_pairs().to_csv("pairs.csv")
    dimprobe("patch", "pairs.csv", "--model", save_circuit(tmp_path / "circuit"), "-k", 1, "--out", "out")
    assert "Nothing has changed" in dimprobe("rerun", "out").stderr
    agreement_pairs()[5:].to_csv("pairs.csv")
    assert "The data changed" in dimprobe("rerun", "out").stderr


def test_no_worker_gets_a_local_job_and_a_killed_command_fails_it(app):
    stores = app.backend
    request, _ = plan("probe", ProbeSettings(dataset="/private"), 60, lambda named: named.text, local=True)
    job = stores.jobs.add(request, reserve=stores.artifacts.reserve)
    with stores.command_lock(job.id):
        stores.end_abandoned()
        assert stores.jobs.get(job.id).state == "queued"
        assert (stores.dispatcher.send_missing(grace=0), stores.leases.claim(job.id, "a worker")) == (0, None)
    stores.end_abandoned()
    assert "was killed" in stores.jobs.get(job.id).error
    assert_problem(app.post(f"/probes/{job.id}/retry"), 409, "Run that command again")


def test_a_local_job_can_be_cancelled_and_its_rerun_meets_the_services_guards(app, client, tmp_path):
    settings = ProbeSettings(**tiny_request(tmp_path))
    with pytest.raises(DimprobeError, match="was cancelled"):
        run_locally(app.backend.config, "probe", settings, lambda *_: next(client.jobs()).cancel())
    with pytest.raises(ServiceError, match="outside the folders"):
        client.rerun(run_locally(app.backend.config, "probe", settings).job.id)


def test_a_rerun_reads_the_file_that_the_job_read_and_no_other_of_its_name(
    app, client, dimprobe, monkeypatch
):
    def run_in(folder, seed):
        request = tiny_request(folder, seed=seed) | {"dataset": "tiny", "model": "tiny.npy"}
        monkeypatch.chdir(folder)
        return run_locally(app.backend.config, "probe", ProbeSettings(**request)).job.id

    inside, outside = run_in(app.data / "mine", 1), run_in(app.data.with_name("private"), 2)
    tiny_request(app.data)
    monkeypatch.chdir(app.data)
    again = client.rerun(inside)
    assert again.last_status.dataset == str(app.data / "mine/tiny")
    with pytest.raises(ServiceError, match="private/tiny is outside the folders"):
        client.rerun(outside)
    shutil.rmtree(app.data.with_name("private"))
    assert "private/tiny" in dimprobe("rerun", outside).stderr.partition("Error")[2]


def test_the_start_of_an_id_will_do_and_a_status_links_to_the_report(app, client, dimprobe, tmp_path):
    request = tiny_request(tmp_path)
    job = run_locally(app.backend.config, "probe", ProbeSettings(**request)).job
    start = job.id[:8]
    assert requests.get(client.job(start).last_status.report_url, timeout=60).text.count("<h1") == 1
    with_no_server = json.loads(dimprobe("status", start, "--json").stdout)["report_url"]
    assert with_no_server == app.backend.artifacts.report(job).as_uri()
    assert dimprobe("apply", start, request["dataset"], "--model", request["model"]).exit_code == 0
    queued = client.apply(start, request["dataset"]).cancel()
    assert (queued.settings["result"], queued.report_url) == (job.id, None)

    with app.backend.engine.begin() as connection:
        connection.execute(update(jobs).filter_by(id=queued.id).values(id=start + "0" * 24))
    assert "Give more of the id" in dimprobe("delete", start).stderr
    assert [each.id for each in client.delete(job.id[:20], job.id).deleted] == [job.id]


def test_an_error_names_the_commands_own_options(dimprobe):
    said = dimprobe("run", "sample", "--min-types", 0, "-k", 0).stderr
    assert re.findall(r"(\S+): input should be", said) == ["--min-types", "-k"]
    assert "Error: min_types.csv does not exist" in dimprobe("run", "min_types.csv").stderr


def test_an_error_calls_an_upload_by_its_name(app, client, tmp_path):
    (tmp_path / "mine.conllu").write_text("1\tone column short\n")
    (tmp_path / "mine.npy").write_text("no array")
    for request in (
        {"dataset": tmp_path / "mine.conllu"},
        {"dataset": "sample", "model": tmp_path / "mine.npy"},
    ):
        with pytest.raises(DimprobeError, match=r"mine\.(conllu|npy)") as failure:
            app.run(client.submit(**request).id)
        assert "upload-" not in str(failure.value)


def test_the_service_finds_uploads_by_name_and_repeats_a_job(app, client, tmp_path):
    job = client.submit(**tiny_request(tmp_path), name="é", tags={"set": "1"})
    client.submit("sample", tags={"set": "2"})
    for wanted in ({"dataset": "tiny"}, {"model": "tiny.npy"}, {"name": "é"}, {"tags": {"set": "1"}}):
        assert [each.id for each in client.jobs(**wanted)] == [job.id], wanted
    assert list(client.jobs(dataset="tin")) == []
    for query in ("tag=set", 'tag=a"b=1', "tag=set=1&tag=set=2"):
        assert_problem(app.get(f"/jobs?{query}"), 422, "NAME=VALUE", field="tag")
    with pytest.raises(ServiceError, match="its state is queued"):
        client.rerun(job)
    again = client.rerun(app.run(job.id))
    app.run(again.id)
    assert (again.changes(), again.status().settings) == ([], job.last_status.settings)


@pytest.mark.parametrize(
    "tags", [{"model": "x"}, {"mlflow.runName": "x"}, {"a'b": "x"}, {"a": ""}, {"a": 1}, []]
)
def test_a_bad_tag_is_refused(idle_app, tags):
    assert_problem(idle_app.post("/probes", {"dataset": "sample", "tags": tags}), 422, field="tags")


def test_deleting_refuses_what_is_running_or_in_use(app, client, tmp_path):
    probe = client.submit(**tiny_request(tmp_path))
    upload, other = probe.last_status.dataset, client.study(datasets=["sample"], tags={"a": "b"})
    (member,) = client.jobs(parent_id=other.id, tags={"a": "b"})
    other.cancel()
    app.run(probe.id)
    user = client.apply(probe, upload)
    for doomed, reason in (
        (user, "still queued"),
        (probe, user.id),
        (upload, "in use"),
        (member, "Delete the study"),
    ):
        with pytest.raises(ServiceError, match=f"{reason}.*Nothing was deleted"):
            client.delete(doomed, *([] if doomed is member else [other]))
    assert_problem(app.post("/deletions", {}), 422, field="ids")
    assert client.delete(older_than_days=1).deleted == []

    thinned = client.delete(older_than_days=0)
    assert [each.id for each in thinned.deleted] == [other.id]
    assert set(thinned.kept) == {probe.id, upload, probe.last_status.model}
    user.cancel()
    assert app.http.delete(f"/api/v1/applications/{user.id}").json["deleted"][0]["id"] == user.id
    assert len(client.delete(older_than_days=0).deleted) == 3
    assert [*(app.home / "jobs").iterdir(), *(app.home / "uploads").iterdir(), *client.jobs()] == []
    assert list(Tracker(app.backend).due()) == []


def test_downloads_are_listed_and_pruned(dimprobe, tmp_path, monkeypatch):
    monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path))
    old, new = tmp_path / "treebanks-v1/UD_X-r2.1/train.conllu", tmp_path / "fasttext/cc.lt.300.bin"
    for file in (old, new):
        file.parent.mkdir(parents=True)
        file.write_text("words")
    os.utime(old, (time.time() - 10**7,) * 2)
    assert [each["size"] for each in json.loads(dimprobe("cache", "--json").stdout)["downloads"]] == [5, 5]
    assert "UD_X" not in dimprobe("cache", "prune").stdout
    assert "UD_X" in dimprobe("cache", "prune", "--downloads", "--unused-days", 30).stdout
    assert (old.parent.exists(), new.exists()) == (False, True)
    dimprobe("cache", "prune", "--downloads")
    assert not new.exists()
