"""Backup, restore and delete, killed at each of their steps or crossed by another command."""

import os
import random
import shutil
import signal
import sqlite3
import sys
import tarfile
from contextlib import closing
from itertools import count

import pytest

from probing.errors import DimprobeError
from tasks.config import Config
from tasks.storage.artifacts import files_under, staging
from tasks.storage.backups import restore_backup, write_backup
from tasks.stores import Stores, delete
from tests.support.jobs import add_job, add_study, claim, make_backend, read_from

# Python announces each of these just before it happens. Between two of them nothing changes but inside SQLite.
STEPS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "sqlite3.connect"}

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def config_of(home):
    return read_from(Config, {"DIMPROBE_HOME": home})


def succeed(stores, job, rng):
    lease = claim(stores, job)
    with staging(stores.scratch) as folder:
        for name in ("report.html", "scores.csv"):
            (folder / name).write_bytes(rng.randbytes(2000))
        stores.artifacts.save(lease, folder)
    stores.leases.succeed(lease, f'"{rng.random()}"')


@pytest.fixture
def home(tmp_path):
    """A probe, a study with one member that succeeded and one that failed, and an upload."""
    rng = random.Random(0)
    with closing(make_backend(tmp_path / "home")) as stores:
        succeed(stores, add_job(stores), rng)
        study, (good, bad) = add_study(stores, 2)
        succeed(stores, good, rng)
        stores.leases.fail(claim(stores, bad), "It broke.")
        stores.leases.follow_members()
        succeed(stores, study, rng)
        with staging(stores.scratch) as folder:
            for name in ("train.csv", "test.csv"):
                (folder / name).write_bytes(rng.randbytes(2000))
            stores.uploads.add(folder, "mine")
    return tmp_path / "home"


def state(home):
    """Each job and upload with its files, as the next command finds them. Nothing else may lie about."""

    def read(folder):
        return {name: path.read_bytes() for name, path in files_under(folder).items()}

    with closing(Stores(config_of(home))) as stores:
        found = {upload.id: read(stores.uploads.folder(upload.id)) for upload in stores.uploads.all()}
        for job in stores.jobs.page().jobs:
            found[job.id] = job.state, job.snapshot and read(stores.artifacts.folder(job))
    assert {folder.name for folder in (*home.glob("jobs/*"), *home.glob("uploads/*"))} <= set(found)
    assert [*home.glob("scratch/*"), *home.glob(".*")] == []
    return found


def is_killed_at(step, place, work):
    """Do the work in a copy of this process that gets `kill -9` at that step under `place`, if there is one."""
    if not (child := os.fork()):
        steps = count()

        def kill(event, arguments):
            # Deleting a folder names its files relative to it.
            is_ours = event in ("os.remove", "os.rmdir") or (
                event in STEPS and str(place) in str(arguments[0])
            )
            if is_ours and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(kill)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def test_a_killed_backup_leaves_the_earlier_file_or_a_whole_new_one(home, tmp_path):
    file, config, whole, seen = tmp_path / "backups/lab.tar.gz", config_of(home), state(home), set()
    write_backup(config, file)
    # Zeros after a gzip stream are ignored, and tell this backup from any new one.
    earlier = file.read_bytes() + bytes(8)
    for step in count():
        file.write_bytes(earlier)
        was_killed = is_killed_at(step, tmp_path, lambda: write_backup(config, file))
        seen.add((was_killed, is_new := file.read_bytes() != earlier))
        if is_new:
            restore_backup(config_of(tmp_path / f"after-{step}"), file)
            assert state(tmp_path / f"after-{step}") == whole
        if not was_killed:
            break
        write_backup(config, file)
        assert list(file.parent.iterdir()) == [file]
    assert (state(home), seen) == (whole, {(True, False), (True, True), (False, True)})


def test_a_killed_restore_leaves_nothing_or_everything(home, tmp_path):
    file, whole, seen = tmp_path / "lab.tar.gz", state(home), []
    write_backup(config_of(home), file)
    for step in count():
        config = config_of(tmp_path / f"new-{step}")
        if not is_killed_at(step, tmp_path, lambda config=config: restore_backup(config, file)):
            break
        config.home.mkdir(exist_ok=True)
        seen.append(state(shutil.copytree(config.home, tmp_path / f"started-{step}")))
        assert seen[-1] in ({}, whole)
        if not seen[-1]:
            restore_backup(config, file)
        assert state(config.home) == whole
    assert (seen[0], seen[-1]) == ({}, whole)


def test_a_killed_delete_leaves_the_jobs_and_the_upload_each_whole_or_gone(home, tmp_path):
    whole, seen = state(home), []
    only_upload = {name: files for name, files in whole.items() if name.startswith("upload-")}
    for step in count():
        config = config_of(shutil.copytree(home, tmp_path / f"copy-{step}"))
        was_killed = is_killed_at(
            step, tmp_path, lambda config=config: delete(Stores(config), [], 0, dry_run=False)
        )
        if (found := state(config.home)) not in seen:
            seen.append(found)
        if not was_killed:
            break
    assert seen == [whole, only_upload, {}]


@pytest.mark.parametrize("change", ["delete", "retry"])
def test_what_changes_during_a_backup_is_whole_or_absent(home, tmp_path, monkeypatch, change):
    whole, add = state(home), tarfile.TarFile.add

    def retry(stores):
        (study,) = stores.jobs.page(kind="study").jobs
        stores.jobs.retry(study.id)
        succeed(stores, stores.jobs.members(study.id)[1], random.Random(1))
        stores.leases.follow_members()
        succeed(stores, study, random.Random(2))

    for step in count():
        config, calls = config_of(shutil.copytree(home, tmp_path / f"copy-{step}")), count()

        def add_after_change(*arguments, step=step, config=config, calls=calls, **options):
            if next(calls) == step:
                with closing(Stores(config)) as stores:
                    retry(stores) if change == "retry" else delete(stores, [], 0, dry_run=False)
            add(*arguments, **options)

        monkeypatch.setattr(tarfile.TarFile, "add", add_after_change)
        write_backup(config, tmp_path / "lab.tar.gz")
        assert restore_backup(config_of(tmp_path / f"new-{step}"), tmp_path / "lab.tar.gz")[1] == []
        found = state(tmp_path / f"new-{step}")
        assert all(each in (whole[name], ("queued", None)) for name, each in found.items())
        if next(calls) <= step:
            break
    assert (step > 10, found) == (True, whole)


def test_a_restore_after_a_crash_does_not_replay_the_old_journal(home, tmp_path):
    file, config, whole = tmp_path / "lab.tar.gz", config_of(home), state(home)
    write_backup(config, file)

    def write_and_crash():
        add_job(make_backend(home))
        os._exit(0)

    is_killed_at(-1, tmp_path, write_and_crash)
    assert (home / "jobs.db-wal").stat().st_size
    with pytest.raises(DimprobeError, match="already") as refusal:
        restore_backup(config, file)
    for name in str(refusal.value).partition(" holds ")[2].partition(" already")[0].split(", "):
        (home / name).rename(tmp_path / name)
    assert restore_backup(config, file) == (4, [])
    assert state(home) == whole


def test_a_restore_checks_the_tables_and_says_which_files_are_lacking(home, tmp_path):
    def restore(name):
        with tarfile.open(tmp_path / "lab.tar.gz", "w:gz") as archive:
            archive.add(home / "jobs.db", "jobs.db")
        return restore_backup(config_of(tmp_path / name), tmp_path / "lab.tar.gz")

    assert len(restore("no files")[1]) == 3
    with closing(sqlite3.connect(home / "jobs.db")) as table:
        (page,) = table.execute("SELECT rootpage FROM sqlite_master WHERE name = 'outcomes'").fetchone()
    with (home / "jobs.db").open("r+b") as database:
        database.seek((page - 1) * 4096)
        database.write(bytes(4096))
    with pytest.raises(DimprobeError, match="is damaged"):
        restore("bad page")
