"""Pictures and recordings through the routes: uploaded by the client, uploaded as an archive, and read from a path."""

import shutil

import pandas
import pytest

import probing
from service.client import Client
from tests.support.api import App, assert_problem, serving
from tests.support.media import save_media_model, save_pictures, save_recordings


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    app = App(tmp_path_factory.mktemp("lab"))
    with serving(app.flask) as url:
        app.client = Client(url, quiet=True)
        yield app
    app.backend.close()


def finished(lab, job):
    lab.run(job.id)
    return job.results()


@pytest.mark.parametrize("family", ["vit", "wav2vec2"])
def test_an_uploaded_folder_or_archive_gives_the_result_of_the_folder_itself(lab, tmp_path, family):
    folder = (save_pictures if family == "vit" else save_recordings)(tmp_path / "data")
    if family == "wav2vec2":
        rows = pandas.read_csv(folder / "metadata.csv")
        spans = pandas.concat([rows.assign(start=0, end=0.1), rows.assign(start=0.1, end=0.3)]).sort_index(
            kind="stable"
        )
        spans.to_csv(folder / "metadata.csv", index=False)
    options = {"model": save_media_model(lab.data / family, family), "k": 2, "folds": 0}
    (here,) = probing.run(folder, quiet=True, **options).results
    for data in (folder, shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "data")):
        job = lab.client.submit(data, **options)
        (there,) = finished(lab, job).results
        assert (there.data_hash, there.dimension_names) == (here.data_hash, here.dimension_names)
        assert there.cards[0].top[0].picture in job.artifact("report.html").decode()
    assert len(finished(lab, lab.client.apply(job, folder)).predictions) == sum(here.tokens.values())


def test_a_table_in_a_data_folder_cannot_name_a_file_outside_it(lab, tmp_path):
    recordings, secret = save_recordings(lab.data / "guarded"), save_recordings(tmp_path / "secret") / "0.wav"
    request = {"dataset": str(recordings / "metadata.csv")}
    assert lab.post("/inspections", request).json["unit"] == "recording"
    (recordings / "0.wav").unlink()
    (recordings / "0.wav").symlink_to(secret)
    assert_problem(lab.post("/inspections", request), 422, "leads out of the table's folder", field="dataset")
