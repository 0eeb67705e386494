"""A home folder as one file, and back, at any path."""

import gzip
import re
import sqlite3
import tarfile
import tempfile
import zlib
from contextlib import closing
from pathlib import Path

from probing.errors import DimprobeError
from probing.io.disk import replacing
from tasks.config import Config
from tasks.storage.packing import files_under

_JOBS, _MLFLOW, _MLFLOW_FILES = "jobs.db", "mlflow.db", "mlflow-artifacts"
# The job table is last, so that a restore that was cut off does not look whole.
_STATE = ("uploads", "jobs", _MLFLOW_FILES, _MLFLOW, _JOBS)


def holds_mlflow(config: Config) -> bool:
    return config.tracking_uri == f"sqlite:///{config.home / _MLFLOW}"


def write_backup(config: Config, file: Path) -> int:
    """How many jobs it holds. The service may be running; the jobs that it is working on will start afresh."""
    home = _whole_home(config)
    with (
        replacing(file) as draft,
        tarfile.open(draft, "w:gz", compresslevel=1, dereference=True) as archive,
        tempfile.TemporaryDirectory(dir=draft.parent) as scratch,
    ):
        # In this order, MLflow's copy has all that the table's copy calls logged, and the files all that both name.
        for name in (_JOBS, _MLFLOW):
            if (home / name).exists():
                with closing(sqlite3.connect(home / name, timeout=30)) as live:
                    live.execute("VACUUM INTO ?", [str(Path(scratch, name))])
        with closing(sqlite3.connect(Path(scratch, _JOBS))) as table, table:
            table.execute("UPDATE jobs SET snapshot = NULL WHERE state = 'running'")
            jobs = table.execute("SELECT id, snapshot FROM jobs").fetchall()
        for copy in Path(scratch).iterdir():
            archive.add(copy, copy.name)
        folders = ["uploads", _MLFLOW_FILES]
        for job_id, snapshot in jobs:
            if (home / "jobs" / job_id).is_dir():
                archive.add(home / "jobs" / job_id, f"jobs/{job_id}", recursive=False)
                folders += [f"jobs/{job_id}/{snapshot}"] if snapshot else []
        for folder in folders:
            for name, path in files_under(home / folder).items():
                archive.add(path, f"{folder}/{name}")
    return len(jobs)


def restore_backup(config: Config, file: Path) -> int:
    """How many jobs came back. Nothing is overwritten, and a damaged file changes nothing."""
    home = _whole_home(config)
    if present := [name for name in _STATE if (home / name).exists()]:
        raise DimprobeError(
            f"{home} holds {', '.join(present)} already. Move it aside, or set DIMPROBE_HOME to a new folder."
        )
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as name:
        draft = Path(name)
        try:
            with gzip.open(file) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
                archive.extractall(draft, filter="data")
                stream.read()  # The checksum is at the very end.
            with closing(sqlite3.connect(draft / _JOBS)) as table:
                (count,) = table.execute("SELECT count(*) FROM jobs").fetchone()
        except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, sqlite3.DatabaseError) as error:
            raise DimprobeError(
                f"{file} is damaged, or was not made by `dimprobe backup`: {error}. Try another copy."
            ) from None
        if (draft / _MLFLOW).exists():
            _point_mlflow_at(draft / _MLFLOW, home / _MLFLOW_FILES)
        for part in _STATE:
            if (draft / part).exists():
                (draft / part).rename(home / part)
    return count


def _whole_home(config: Config) -> Path:
    if config.database_url != f"sqlite:///{config.home / _JOBS}":
        raise DimprobeError(
            "DIMPROBE_DATABASE_URL puts the job table outside the home folder, so one file cannot hold both. "
            "Dump that database and copy the folder, as docs/operations.md does for compose."
        )
    return config.home


def _point_mlflow_at(store: Path, artifacts: Path) -> None:
    """MLflow keeps the absolute path of every run's files."""

    def moved(uri: str) -> str:
        return re.sub(rf"^(file://)?/.*/{_MLFLOW_FILES}(?=/|$)", lambda _: artifacts.as_uri(), uri)

    with closing(sqlite3.connect(store)) as database, database:
        database.create_function("moved", 1, moved)
        database.execute("UPDATE experiments SET artifact_location = moved(artifact_location)")
        database.execute("UPDATE runs SET artifact_uri = moved(artifact_uri)")
