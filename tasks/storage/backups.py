"""A home folder as one file, and back, at any path. Killed at any step, both leave the old state or the new."""

import gzip
import os
import re
import shutil
import sqlite3
import tarfile
import zlib
from contextlib import closing, suppress
from pathlib import Path

from probing.errors import DimprobeError
from probing.io.disk import make_private
from tasks.config import Config
from tasks.job import State
from tasks.storage.artifacts import files_under, staging, sweep_staging
from tasks.storage.inputs import MANIFEST
from tasks.table.database import open_database
from tasks.table.job_store import JobStore

_JOBS, _MLFLOW, _MLFLOW_FILES = "jobs.db", "mlflow.db", "mlflow-artifacts"
_STATE = ("jobs", "uploads", _MLFLOW_FILES, _MLFLOW, _JOBS)
# A crash leaves these files beside a database. SQLite would replay them into any other that took its name.
_JOURNALS = tuple(f"{name}-{end}" for name in (_MLFLOW, _JOBS) for end in ("wal", "shm", "journal"))
_RESTORED = ".restored"


def holds_mlflow(config: Config) -> bool:
    return config.tracking_uri == f"sqlite:///{config.home / _MLFLOW}"


def write_backup(config: Config, file: Path) -> int:
    """Return how many jobs the backup holds. The service may run on, and its unfinished jobs will start afresh."""
    home = _whole_home(config)
    if os.path.lexists(file) and not _is_backup(file):
        raise DimprobeError(f"{file} exists, and is not a backup of dimprobe's. Choose another name.")
    file.parent.mkdir(parents=True, exist_ok=True)
    sweep_staging(file.parent)
    with staging(file.parent) as copies:
        # The job table is copied before MLflow's store, and both before the files, so that each has all that the
        # earlier ones refer to.
        databases = [name for name in (_JOBS, _MLFLOW) if (home / name).exists()]
        for name in databases:
            _execute(home / name, "VACUUM INTO ?", str(copies / name))
        _execute(copies / _JOBS, "UPDATE jobs SET snapshot = NULL WHERE state = 'running'")
        with (copies / "draft").open("wb") as draft:
            with tarfile.open(fileobj=draft, mode="w:gz", compresslevel=1, dereference=True) as archive:
                _add_files(archive, home, _snapshots(copies))
                _follow_changes(copies, _snapshots(home))
                for name in databases:
                    archive.add(copies / name, name)
            draft.flush()
            os.fsync(draft.fileno())
        count = len(_snapshots(copies))
        (copies / "draft").chmod(0o600)
        (copies / "draft").replace(file)
    return count


def _is_backup(file: Path) -> bool:
    with suppress(OSError, EOFError, tarfile.TarError, zlib.error), tarfile.open(file, "r:gz") as archive:
        return _JOBS in archive.getnames()
    return False


def _add_files(archive: tarfile.TarFile, home: Path, snapshots: dict[str, str | None]) -> None:
    folders = ["uploads", _MLFLOW_FILES, *(f"jobs/{job}/{name}" for job, name in snapshots.items() if name)]
    names = [f"jobs/{job_id}" for job_id in snapshots]
    names += [f"{folder}/{name}" for folder in folders for name in files_under(home / folder)]
    for name in names:
        with suppress(FileNotFoundError):  # The file was deleted meanwhile, and the live table says so.
            archive.add(home / name, name, recursive=False)


def _follow_changes(copies: Path, live: dict[str, str | None]) -> None:
    """Update the table's copy for files that were deleted while the archive was written."""
    engine = open_database(f"sqlite:///{copies / _JOBS}")
    jobs, copied = JobStore(engine), _snapshots(copies)
    for job in [jobs.get(job_id) for job_id, name in copied.items() if live.get(job_id, "deleted") != name]:
        if job.id not in live and not job.parent_id:
            jobs.end(job.id, State.CANCELLED)
            jobs.remove(job.id)
        elif job.id in live:
            if job.state == State.SUCCEEDED:  # Only a study that was retried gets other files.
                jobs.retry(job.id)
            _execute(copies / _JOBS, "UPDATE jobs SET snapshot = NULL WHERE id = ?", job.id)
    engine.dispose()


def restore_backup(config: Config, file: Path) -> tuple[int, list[str]]:
    """Return how many jobs came back, and which lack their files. Nothing is overwritten."""
    home = _whole_home(config)
    finish_restore(home)
    if present := [name for name in (*_STATE, *_JOURNALS) if (home / name).exists()]:
        raise DimprobeError(
            f"{home} holds {', '.join(present)} already. Stop the service and move all of that aside, "
            "or set DIMPROBE_HOME to a new folder."
        )
    make_private(home)
    sweep_staging(home)
    with staging(home) as draft:
        try:
            _unpack_checked(file, draft)
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, sqlite3.DatabaseError) as error:
            raise DimprobeError(
                f"{file} is damaged, or was not made by `dimprobe backup`: {error}. Try another copy."
            ) from None
        if (draft / _MLFLOW).exists():
            _point_mlflow_at(draft / _MLFLOW, home / _MLFLOW_FILES)
        draft.rename(home / _RESTORED)  # From here on the restore counts, whoever finishes it.
    finish_restore(home)
    snapshots = _snapshots(home)
    lacking = [job for job, name in snapshots.items() if name and not (home / "jobs" / job / name).is_dir()]
    return len(snapshots), lacking


def finish_restore(home: Path) -> None:
    """Move a checked backup's parts into place. Whoever opens the home folder calls this first."""
    for part in _STATE:
        with suppress(FileNotFoundError):
            (home / _RESTORED / part).rename(home / part)
    with suppress(OSError):
        (home / _RESTORED).rmdir()


def _unpack_checked(file: Path, draft: Path) -> None:
    with gzip.open(file) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        archive.extractall(
            draft, (each for each in archive if each.name.split("/")[0] in _STATE), filter="data"
        )
        stream.read()  # The checksum is at the very end.
    for database in draft.glob("*.db"):
        if (verdict := _execute(database, "PRAGMA integrity_check")[0][0]) != "ok":
            raise sqlite3.DatabaseError(f"in {database.name}, {verdict}")
    # Of a job or an upload that was deleted during the backup, the archive may hold a part.
    snapshots = _snapshots(draft)
    strays = [folder for folder in draft.glob("jobs/*") if folder.name not in snapshots]
    for folder in strays + [folder for folder in draft.glob("uploads/*") if not (folder / MANIFEST).exists()]:
        shutil.rmtree(folder)


def _whole_home(config: Config) -> Path:
    if config.database_url != f"sqlite:///{config.home / _JOBS}":
        raise DimprobeError(
            "DIMPROBE_DATABASE_URL puts the job table outside the home folder, so one file cannot hold both. "
            "Dump that database and copy the folder, as docs/operations.md does for compose."
        )
    return config.home


def _execute(database: Path, statement: str, *values: str) -> list[tuple[str, ...]]:
    with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def _snapshots(folder: Path) -> dict[str, str | None]:
    """The name of each job's files, by its id, in the job table of this folder."""
    return {row[0]: row[1] for row in _execute(folder / _JOBS, "SELECT id, snapshot FROM jobs")}


def _point_mlflow_at(store: Path, artifacts: Path) -> None:
    """Rewrite the absolute path that MLflow keeps of every run's files."""

    def moved(uri: str) -> str:
        return re.sub(rf"^(file://)?/.*/{_MLFLOW_FILES}(?=/|$)", lambda _: artifacts.as_uri(), uri)

    with closing(sqlite3.connect(store)) as database, database:
        database.create_function("moved", 1, moved)
        database.execute("UPDATE experiments SET artifact_location = moved(artifact_location)")
        database.execute("UPDATE runs SET artifact_uri = moved(artifact_uri)")
