import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient, MlflowException

from tests.compatibility.write_home import HOMES
from tests.support.api import App
from tests.support.jobs import logged_result

PROJECT = Path(__file__).parents[2]


@pytest.fixture
def backed_up(dimprobe, tmp_path, monkeypatch):
    """The first released home in a backup, made while a job ran. The home itself is gone."""
    shutil.unpack_archive(HOMES / "format-1.zip", tmp_path / "old/home")
    app = App(tmp_path / "old")
    running, app.lease = app.backend.leases.claim(
        app.backend.jobs.page(state="queued").jobs[0].id, "a worker"
    )
    app.running, app.listed = running.id, app.get("/jobs").json["items"]
    monkeypatch.setenv("DIMPROBE_HOME", str(app.home))
    assert dimprobe("backup", tmp_path / "lab.tar.gz").exit_code == 0
    app.backend.close()
    shutil.rmtree(tmp_path / "old")
    monkeypatch.setenv("DIMPROBE_HOME", str(tmp_path / "new place/home"))
    return app


def test_a_home_comes_back_whole_at_another_path_and_can_be_thinned(backed_up, dimprobe, tmp_path):
    assert dimprobe("restore", tmp_path / "lab.tar.gz").exit_code == 0
    app = App(tmp_path / "new place")
    assert app.get("/jobs").json["items"] == backed_up.listed
    probe = backed_up.listed[-1]["id"]
    (result,) = app.get(f"/probes/{probe}/results").json["results"]
    stored = json.loads(app.get(f"/probes/{probe}/artifacts/{result['folder']}/result.json").data)
    store = app.backend.config.tracking_uri
    subprocess.run([sys.executable, "-m", "mlflow", "db", "upgrade", store], check=True, capture_output=True)
    assert logged_result(MlflowClient(store), result["run_id"], tmp_path / "got") == stored

    app.backend.leases.hand_back(backed_up.lease)
    assert app.get(f"/probes/{app.run(backed_up.running)}").json["state"] == "succeeded"
    again = dimprobe("restore", tmp_path / "lab.tar.gz")
    assert (again.exit_code, "already" in again.stderr) == (2, True)

    assert dimprobe("delete", probe).exit_code == 0
    collect = re.search(r"^mlflow gc.*", (PROJECT / "docs/operations.md").read_text(), re.MULTILINE)[0]
    subprocess.run(["sh", "-c", f"{shlex.quote(sys.executable)} -m {collect}"], check=True, cwd=tmp_path)
    with pytest.raises(MlflowException, match="not found"):
        MlflowClient(store).get_run(result["run_id"])
    app.backend.close()


def test_a_backup_that_cannot_be_written_names_its_file(make_app, dimprobe, tmp_path, monkeypatch):
    app = make_app()
    app.submit()
    monkeypatch.setenv("DIMPROBE_HOME", str(app.home))
    (tmp_path / "a file").touch()
    done = dimprobe("backup", tmp_path / "a file/lab.tar.gz")
    assert (done.exit_code, f"Cannot back up to {tmp_path}/a file/lab.tar.gz" in done.stderr) == (1, True)


def test_a_damaged_backup_restores_nothing(backed_up, dimprobe, tmp_path):
    whole = (tmp_path / "lab.tar.gz").read_bytes()
    wrong_checksum = whole[:-8] + bytes(4) + whole[-4:]
    for content in (whole[: len(whole) // 2], wrong_checksum, b"", b"SELECT 1;"):
        (tmp_path / "bad").write_bytes(content)
        done = dimprobe("restore", tmp_path / "bad")
        assert (done.exit_code, "is damaged" in done.stderr) == (2, True)
        assert list((tmp_path / "new place/home").iterdir()) == []


def test_a_backup_that_would_lack_the_jobs_is_refused(app, dimprobe, tmp_path, monkeypatch):
    monkeypatch.setenv("DIMPROBE_HOME", str(tmp_path / "mistyped"))
    assert "holds no jobs" in dimprobe("backup", tmp_path / "file").stderr
    app.submit()
    monkeypatch.setenv("DIMPROBE_HOME", str(app.home))
    monkeypatch.setenv("DIMPROBE_DATABASE_URL", f"sqlite:///{tmp_path}/elsewhere.db")
    assert "outside the home folder" in dimprobe("backup", tmp_path / "file").stderr
    assert not (tmp_path / "file").exists()
