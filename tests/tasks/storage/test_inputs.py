from contextlib import closing

import pytest

from probing.errors import DimprobeError
from probing.io.disk import write_record
from probing.schema.probe_request import ProbeSettings
from probing.studies.request import StudySettings
from probing.tagger.card import CARD_FILE, TaggerCard
from tasks.worker.workspace import Workspace
from tests.support.jobs import add_job, claim, make_backend


@pytest.fixture
def data(backend, tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/secret.conllu").touch()
    data = backend.config.data_dirs[0]
    (data / "good").mkdir()
    (data / "link").symlink_to(tmp_path / "private")
    (data / "leaky/deep").mkdir(parents=True)
    (data / "leaky/deep/x.conllu").symlink_to(tmp_path / "private/secret.conllu")
    return data


def submit(backend, **fields):
    return backend.submit("probe", ProbeSettings(**{"dataset": "sample", **fields}))


@pytest.mark.parametrize("field", ["dataset", "dev_file", "test_file", "model", "labels_from"])
@pytest.mark.parametrize("path", ["../private", "link", "link/secret.conllu", "leaky", "../data-too"])
def test_no_field_leads_out_of_the_data_folders(backend, data, field, path):
    with pytest.raises(DimprobeError, match="outside") as raised:
        submit(backend, **{field: f"{data}/{path}"})
    assert raised.value.field == field
    assert backend.jobs.queue_length() == 0


def test_a_refusal_does_not_tell_whether_the_path_exists(backend, data):
    messages = []
    for name in ("private", "missing"):
        with pytest.raises(DimprobeError) as raised:
            submit(backend, model=f"tagger:{data.parent / name}")
        messages.append(str(raised.value).replace(name, ""))
    assert messages[0] == messages[1]


def test_names_pass_and_relative_paths_are_found_in_the_data_folders(backend, data):
    (data / "good/loop").symlink_to(data / "good")
    job = submit(backend, dataset="good", model="tagger:good")
    assert (job.dataset, job.model) == (f"{data}/good", f"tagger:{data}/good")
    job = submit(backend, dataset="UD_Turkish-IMST@2.1", model="org/name")
    assert (job.dataset, job.model) == ("UD_Turkish-IMST@2.1", "org/name")


def test_without_data_folders_no_path_is_read(tmp_path):
    with closing(make_backend(tmp_path)) as backend, pytest.raises(DimprobeError, match="reads no paths"):
        submit(backend, dataset=str(tmp_path))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dataset": "https://example.invalid/x.conllu"}, "is a URL"),
        ({"model": "tagger:s3://bucket/x"}, "is a URL"),
        ({"dataset": "upload-" + "0" * 32}, "no upload"),
        ({"labels_from": "0" * 32}, "no job"),
        ({"model": "tagger:" + "0" * 32}, "no job"),
    ],
)
def test_urls_and_unknown_ids_are_refused(backend, fields, message):
    with pytest.raises(DimprobeError, match=message) as raised:
        submit(backend, **fields)
    assert [raised.value.field] == list(fields)


def test_a_job_that_trained_no_tagger_is_refused(backend):
    with pytest.raises(DimprobeError, match="holds no trained tagger"):
        submit(backend, labels_from=submit(backend).id)


@pytest.mark.parametrize(
    "fields",
    [
        {"datasets": ["sample", "link"]},
        {"datasets": [{"dataset": "good", "dev_file": "link/secret.conllu"}]},
        {"datasets": ["UD_Turkish-IMST"], "ud_folder": "link"},
        {"datasets": ["sample"], "models": ["../private/{language}.vec"]},
        {"datasets": ["sample"], "labels_from": "link"},
    ],
)
def test_a_study_is_guarded_like_its_members(backend, data, fields, monkeypatch):
    monkeypatch.chdir(data)
    with pytest.raises(DimprobeError, match="outside"):
        backend.submit("study", StudySettings(**fields))
    assert backend.jobs.queue_length() == 0


def test_the_caller_vets_the_models_of_a_study(backend):
    seen = []
    backend.submit(
        "study", StudySettings(datasets=["sample"], models=["fasttext:{language}"]), vet=seen.append
    )
    assert [named.text for named in seen if named.role == "model"] == ["fasttext:en"]


def test_a_worker_checks_again_what_changed_while_the_job_waited(backend, data, tmp_path):
    job = submit(backend, dataset="good")
    (data / "good/en-train.conllu").symlink_to(tmp_path / "private/secret.conllu")
    workspace = Workspace(backend, job, claim(backend, job), tmp_path, lambda *_: None)
    with pytest.raises(DimprobeError, match="link to somewhere outside"):
        workspace.run()


def test_a_worker_with_another_home_needs_the_address_of_the_api(backend, tmp_path):
    job = add_job(backend)
    with (
        closing(
            make_backend(tmp_path / "elsewhere", DIMPROBE_DATABASE_URL=backend.config.database_url)
        ) as apart,
        pytest.raises(DimprobeError, match="Set DIMPROBE_URL"),
    ):
        Workspace(apart, job, claim(apart, job), tmp_path, lambda *_: None)


def test_the_encoder_that_a_tagger_names_is_guarded_too(backend, data):
    def name_encoder(encoder):
        card = TaggerCard(
            design={"encoder": encoder},
            vocabulary={
                "languages": ["en"],
                "characters": "a",
                "categories": {"UPOS": ["X"]},
                "bundles": [{}],
            },
            frozen={"revision": "any", "layer": 0, "width": 8},
            weights_sha256="any",
        )
        write_record(data / "good" / CARD_FILE, card)

    for allowed in ("org/name", f"tagger:{data}/good"):
        name_encoder(allowed)
        assert submit(backend, labels_from="good").settings["labels_from"] == f"{data}/good"
    for refused, message in ((f"{data.parent}/private", "outside"), ("./good", "relative path")):
        name_encoder(refused)
        with pytest.raises(DimprobeError, match=message):
            submit(backend, model="tagger:good")
