"""Nothing of the user's is overwritten, no two results are mixed, and no other user reads the texts."""

import errno
import json
import os
import shutil
import stat
from pathlib import Path

import pytest

import probing
from probing.errors import DimprobeError
from probing.io import disk
from probing.io.disk import list_answers, remembered
from probing.io.output import MANIFEST, deliver
from tasks.worker.job_process import explain
from tests.support.models import save_tiny_model
from tests.support.stack import tiny_request

RUN = ["run", "tiny", "--model", "tiny.npy", "-k", "2", "--min-types", "5", "--bootstrap", "0"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DIMPROBE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path / "cache"))
    tiny_request(tmp_path)
    return tmp_path / "home"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def probe(**options):
    return probing.run("tiny", model="tiny.npy", layers=0, k=2, min_types=5, quiet=True, **options)


def test_a_users_file_with_one_of_our_names_is_kept_and_so_is_the_job(dimprobe):
    Path("out").mkdir()
    Path("out/report.html").write_text("mine")
    refused = dimprobe(*RUN, "--out", "out")
    assert (refused.exit_code, "out/report.html is in the way" in refused.stderr) == (2, True)
    assert contents("out") == {Path("out/report.html"): b"mine"}
    job = refused.stderr.partition("Job: ")[2][:32]
    assert dimprobe("results", job, "--out", "other").exit_code == 0


def test_a_second_result_replaces_all_of_the_first_and_nothing_else():
    probe(baselines=["dense"]).save("out")
    Path("out/notes.txt").write_text("mine")
    assert probing.load("out").results[0].dense_direction
    probe().save("out")
    assert probing.load("out").results[0].dense_direction is None
    assert Path("out/notes.txt").read_text() == "mine"

    Path("out/report.html").write_text("edited")
    with pytest.raises(DimprobeError, match=r"report\.html is in the way"):
        probe().save("out")


def test_on_a_full_disk_the_first_result_stays_whole(monkeypatch):
    before, second = contents(probe(baselines=["dense"]).save("out")), probe()

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(type(second), "write_report", full)
    with pytest.raises(DimprobeError, match="No space left"):
        second.save("out")
    assert contents("out") == before


def test_a_manifest_cannot_have_a_file_outside_its_folder_removed():
    deliver("out", lambda draft: (draft / "a.txt").write_text("same"))
    Path("outside.txt").write_text("same")
    listed = json.loads(Path("out", MANIFEST).read_text())
    Path("out", MANIFEST).write_text(json.dumps({"../outside.txt": listed["a.txt"]}))
    deliver("out", lambda draft: (draft / "b.txt").write_text("other"))
    assert Path("outside.txt").exists()


def test_a_backup_replaces_only_a_backup_and_all_is_private(dimprobe, home):
    for folder in (home, Path("cache")):
        folder.mkdir()
        folder.chmod(0o755)
    assert dimprobe(*RUN).exit_code == 0
    Path("thesis.tar.gz").write_text("mine")
    refused = dimprobe("backup", "thesis.tar.gz")
    assert (refused.exit_code, Path("thesis.tar.gz").read_text()) == (2, "mine")
    assert [dimprobe("backup", "nightly.tar.gz").exit_code for _ in range(2)] == [0, 0]
    modes = [
        stat.S_IMODE(Path(path).stat().st_mode) for path in (home, disk.cache_folder(), "nightly.tar.gz")
    ]
    assert modes == [0o700, 0o700, 0o600]


def test_the_texts_on_cached_cards_are_listed_pruned_and_limited(dimprobe, tmp_path, monkeypatch):
    probing.run("sample", model=save_tiny_model(tmp_path / "model"), attributes="Tense", k=2, quiet=True)
    assert any(b'"triggers"' in content for content in contents("cache").values())
    assert "of cards and other small results" in dimprobe("cache").stdout
    dimprobe("cache", "prune")
    assert not contents("cache/answers")

    monkeypatch.setattr(disk, "_MOST_ANSWER_BYTES", 250)
    for number in range(10):
        disk.remembered(number, lambda: "x" * 98)
    assert len(contents("cache/answers")) == 3


def test_a_full_disk_is_known_through_copytree(tmp_path):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "from").mkdir()
    (tmp_path / "from/file").touch()
    with pytest.raises(shutil.Error) as raised:
        shutil.copytree(tmp_path / "from", tmp_path / "to", copy_function=full)
    assert "disk is full" in explain(raised.value, "a job").message


def test_deleting_a_job_removes_the_cached_cards(app, tmp_path, monkeypatch):
    monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path / "cache"))
    job = app.run(app.submit(**tiny_request(app.data)))
    remembered("cards", lambda: "a text of the dataset")
    assert app.http.delete(f"/api/v1/probes/{job}").status_code == 200
    assert not list_answers()
