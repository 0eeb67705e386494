import shutil
from pathlib import Path

import numpy as np
import pytest

import probing
from probing.errors import DimprobeError
from service.client import Client, JobFailedError, ServiceError
from tests.support.api import serving
from tests.support.models import save_tiny_model
from tests.support.servers import free_port
from tests.support.stack import TELLING_DIMENSION, tiny_request


@pytest.fixture
def client(url):
    return Client(url, quiet=True)


def test_local_files_are_uploaded_once_and_probed(app, tmp_path):
    request, posts = tiny_request(tmp_path / "laptop", name='Čia "mano"'), []

    def counting(environ, respond):
        posts.append((environ["REQUEST_METHOD"], environ["PATH_INFO"]))
        return app.flask(environ, respond)

    with serving(counting) as url:
        job = Client(url).submit(**request)
        assert Client(url).submit(**request).last_status.dataset == job.last_status.dataset
        assert posts.count(("POST", "/api/v1/datasets")) == 2  # The treebank and the vectors.
        app.run(job.id)
        # No sweeper runs here, so MLflow never catches up.
        results = job.wait(timeout=0)
    assert results.results[0].dataset == 'Čia "mano"'
    frame = results.to_dataframe()
    assert (frame["step"].tolist(), frame["dimension"][0]) == ([1, 2, 3], TELLING_DIMENSION)


def test_three_files_or_an_archive_are_uploaded(app, client, tmp_path):
    folder = Path(tiny_request(tmp_path)["dataset"])
    train, dev, test = (folder / f"en-ud-{split}.conllu" for split in ("train", "dev", "test"))
    stored = client.submit(train, dev_file=dev, test_file=test).last_status.settings
    for field, path in (("dataset", train), ("dev_file", dev), ("test_file", test)):
        assert app.backend.uploads.path(stored[field]).read_bytes() == path.read_bytes()
    archive = shutil.make_archive(tmp_path / "packed", "gztar", tmp_path, folder.name)
    assert client.submit(archive).last_status.dataset == client.upload(folder).id


def test_a_path_on_the_server_need_not_be_uploaded(app, client):
    request = tiny_request(app.data)
    assert client.submit(**request, upload=False).last_status.dataset == request["dataset"]
    assert app.backend.uploads.all() == []


def test_a_study_uploads_what_a_local_ud_folder_has(client, tmp_path):
    tiny_request(tmp_path, name="UD_English")
    study = client.study("paper", ud_folder=tmp_path, k=np.int64(3), layers=range(2))
    settings = study.last_status.settings
    [english] = [entry for entry in settings["datasets"] if not entry["skip"]]
    assert (english["name"], english["dataset"]) == ("English", client.upload(tmp_path / "UD_English").id)
    assert (settings["k"], settings["layers"], settings["estimator"]) == (3, [0, 1], "map")
    models = {job.last_status.model for job in client.jobs(parent_id=study.id)}
    assert models == {"google-bert/bert-base-multilingual-cased", "fasttext:en"}


def test_a_lost_answer_is_retried_and_makes_no_second_job(app, tmp_path):
    answered = []

    def lose_every_other_answer(environ, respond):
        answered.append(environ["PATH_INFO"])
        if environ["REQUEST_METHOD"] == "GET" or answered[-2:-1] == answered[-1:]:
            return app.flask(environ, respond)
        list(app.flask(environ, lambda *_: None))
        respond("502 Bad Gateway", [])
        return []

    with serving(lose_every_other_answer) as url:
        job = Client(url, quiet=True).submit(tiny_request(tmp_path)["dataset"])
    assert (answered.count("/api/v1/datasets"), answered.count("/api/v1/probes")) == (2, 2)
    assert [stored.id for stored in app.backend.jobs.page().jobs] == [job.id]


def test_waiting_says_how_a_job_ended(app, client):
    job = client.submit("sample")
    with pytest.raises(TimeoutError, match="still queued"):
        job.wait(timeout=0)
    app.fail(job.id, "Tense is not eligible.", "attributes")
    with pytest.raises(JobFailedError, match=f"Job {job.id} failed: Tense is not eligible") as failure:
        job.wait()
    assert failure.value.field == "attributes"
    assert (job.retry().state, job.cancel().state) == ("queued", "cancelled")
    with pytest.raises(JobFailedError, match="was cancelled"):
        job.wait()


def test_a_wrong_field_is_refused_before_anything_is_uploaded(app, client, tmp_path):
    with pytest.raises(DimprobeError, match="did you mean estimator"):
        client.submit(tiny_request(tmp_path)["dataset"], estimater="map")
    assert app.backend.uploads.all() == []


def test_a_mistyped_local_path_is_said_to_be_missing_here(client, tmp_path):
    with pytest.raises(ServiceError, match="nothing on this machine") as refusal:
        client.submit(tmp_path / "UD_Mistyped")
    assert (refusal.value.status, refusal.value.field) == (422, "dataset")


def test_the_token_comes_from_the_environment(make_app, monkeypatch):
    with serving(make_app(DIMPROBE_TOKEN="secret").flask) as url:
        with pytest.raises(ServiceError, match="DIMPROBE_TOKEN") as refusal:
            Client(url).submit("sample")
        assert refusal.value.status == 401
        monkeypatch.setenv("DIMPROBE_TOKEN", "secret")
        monkeypatch.setenv("DIMPROBE_URL", url)
        assert Client().submit("sample").status().state == "queued"


def test_a_proxy_is_not_used_for_this_machine(url, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "")
    assert Client(url, retry_for=0).submit("sample").last_status.state == "queued"


def test_a_wrong_address_is_explained():
    def another_program(environ, respond):
        respond("200 OK", [])
        return [b"<html>"]

    with pytest.raises(ServiceError, match="dimprobe serve"):
        Client(f"http://127.0.0.1:{free_port()}", retry_for=0).submit("sample")
    with serving(another_program) as url, pytest.raises(ServiceError, match="did not answer as dimprobe"):
        Client(url).submit("sample")


def test_listing_follows_the_pages(app, client):
    study = client.study(datasets=["sample"], models=[f"lab/model-{number}" for number in range(60)])
    assert len({job.id for job in client.jobs("probe", state="queued")}) == 60
    assert [job.id for job in client.jobs("study")] == [study.id]


def test_past_runs_are_pulled_and_tested_against_each_other(finished, tmp_path):
    client = Client(finished.url, quiet=True)
    summary = client.compare([finished.good, client.job(finished.poor)]).summary()
    [pair] = client.paired_test(finished.good, client.job(finished.poor).download(tmp_path))
    assert pair.test.nmi.estimate == pytest.approx(summary["nmi"][0] - summary["nmi"][1], abs=1e-5)
    assert pair.test.nmi.low > 0.3
    with pytest.raises(DimprobeError, match="The first has Number at layer 0"):
        client.paired_test(finished.good, finished.poor, attribute="Case")


def test_comparing_a_study_and_its_members_fetches_each_result_once(app, tmp_path):
    asked = []

    def counting(environ, respond):
        asked.append(environ["PATH_INFO"])
        return app.flask(environ, respond)

    request = tiny_request(tmp_path)
    datasets, models = [request.pop("dataset")], [request.pop("model")]
    with serving(counting) as url:
        client = Client(url, quiet=True)
        study = client.study(datasets=datasets, models=models, seeds=[0, 1], **request)
        members = [job.id for job in client.jobs("probe")]
        for member in members:
            app.run(member)
        app.backend.leases.follow_members()
        app.run(study.id)
        summary = client.compare(client.jobs()).summary()
    assert sorted(summary.job_id) == sorted(members)
    assert [path for path in asked if path.endswith("/results")] == [f"/api/v1/studies/{study.id}/results"]


def test_a_fetched_outcome_is_the_librarys_and_can_predict(app, tmp_path):
    request = {"model": save_tiny_model(app.data / "model"), "attributes": ["Tense"], "layers": [1], "k": 2}
    with serving(app.flask) as url:
        job = Client(url, quiet=True).submit("sample", **request)
        app.run(job.id)
        fetched, local = job.results(), probing.run("sample", **request, quiet=True)
        assert (type(fetched), fetched.verdict) == (type(local), local.verdict)
        assert fetched.predict(["the dog sees"]).equals(local.predict(["the dog sees"]))
        assert fetched.cards()[0].name == local.results[0].dimension_names[0]
        assert (fetched.save(tmp_path / "saved") / "report.html").exists()
