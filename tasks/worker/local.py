"""Running a job in this process, without the queue.

Such jobs have a table of their own in the home folder. They may read any path and load pickles, so no worker
must ever pick one up, and the API must never serve one.
"""

import os
import tempfile
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, FileLock, Timeout

from probing.errors import DimprobeError
from probing.io.disk import digest_of
from probing.progress import Progress, no_progress
from probing.schema.fields import Input, Role, Settings
from tasks.config import Config
from tasks.job import Job, NotFoundError, State, WrongStateError, is_job_id
from tasks.kinds.registry import kind_named, settings_of
from tasks.queue.tracker import Tracker
from tasks.storage.inputs import contents, named_path
from tasks.stores import Stores, plan
from tasks.table.job_store import NewJob
from tasks.worker.messages import explain
from tasks.worker.work import run_job
from tasks.worker.workspace import Workspace


@dataclass(frozen=True)
class LocalRun:
    outcome: Any
    """The kind's outcome model, with MLflow's run ids unless `job.tracking_error` says why not."""
    folder: Path
    job: Job


def run_locally(
    config: Config,
    kind: str,
    settings: Settings,
    progress: Progress = no_progress,
    *,
    allow_pickle: bool = False,
    fresh: bool = False,
) -> LocalRun:
    """Run a job and log it. A study does only what its last run left undone, unless `fresh` is set."""
    served, own_table = config, f"sqlite:///{config.home}/local-jobs.db"
    config = served.model_copy(update={"database_url": own_table, "data_dirs": ()})
    with closing(Stores(config)) as stores:

        def admit(named: Input) -> str:
            if named.role is Role.RESULT and (folder := _served_result(served, named)):
                return str(folder)
            stores.check_reference(named)
            return named.text

        request, members = plan(kind, settings, config.time_limit, admit)
        key = _resume_key(request, members) if kind_named(kind).resumes else None
        with _only_one(config, key) if key else nullcontext():
            if key:
                _take_up(stores, key, request, fresh)
            job = stores.jobs.add(request, members, idempotency_key=key, reserve=stores.artifacts.reserve)
            _run_members(stores, job, progress, allow_pickle)
            _run(stores, job, progress, allow_pickle)
            _log(stores, job, progress)
        job = stores.jobs.get(job.id)
        outcome = kind_named(kind).outcome_model.model_validate_json(stores.jobs.outcome(job.id))
        return LocalRun(outcome, stores.artifacts.folder(job), job)


def _served_result(config: Config, named: Input) -> Path | None:
    """The files of a probe that the service ran in this home folder, if that is what is named."""
    if not is_job_id(named.text):
        return None
    with closing(Stores(config)) as stores, suppress(NotFoundError):
        job = stores.jobs.get(named.text)
        stores.check_reference(named)
        return stores.artifacts.folder(job)
    return None


def _run_members(stores: Stores, job: Job, progress: Progress, allow_pickle: bool) -> None:
    members = stores.jobs.members(job.id)
    for done, member in enumerate(members):
        progress("members", done, len(members))
        # One member's failure is in the table, and the summary reports it.
        with suppress(DimprobeError):
            _run(stores, member, progress, allow_pickle)
    if members:
        progress("members", len(members), len(members))
        stores.leases.follow_members()


def _run(stores: Stores, job: Job, progress: Progress, allow_pickle: bool) -> None:
    claimed = stores.leases.claim(job.id, "local")
    if claimed is None:
        return  # It succeeded in an earlier run.
    job, lease = claimed
    try:
        with tempfile.TemporaryDirectory(dir=stores.scratch) as scratch:
            outcome = run_job(Workspace(stores, job, lease, Path(scratch), progress, allow_pickle))
    except Exception as error:
        failure = explain(error, job.id)
        stores.leases.fail(lease, failure.message, failure.field)
        raise DimprobeError(failure.message, field=failure.field) from error
    stores.leases.succeed(lease, outcome)


def _log(stores: Stores, job: Job, progress: Progress) -> None:
    """Also logs what earlier runs could not."""
    progress("logging", 0, 1)
    tracker = Tracker(stores)
    if tracker.catch_up(job.id, force=True):
        for root_id in stores.outbox.due():
            # An unfinished study would be left RUNNING. It is logged when it is taken up again.
            if stores.jobs.get(root_id).state.is_final:
                tracker.catch_up(root_id)
    progress("logging", 1, 1)


def _take_up(stores: Stores, key: str, request: NewJob, fresh: bool) -> None:
    """Queue again what the last run of this request left undone, or disown that run if it is out of date."""
    job = stores.jobs.replay(key, request)
    if job is None:
        return
    members = stores.jobs.members(job.id)
    if fresh or any(_inputs_changed(each) for each in members or [job] if each.snapshot):
        stores.jobs.forget_key(key)
        return
    stores.leases.take_back(job.id)
    if not job.state.is_final and any(each.state == State.FAILED for each in members):
        stores.jobs.cancel(job.id)
    with suppress(WrongStateError):  # Nothing failed.
        stores.jobs.retry(job.id)


def _inputs_changed(job: Job) -> bool:
    files = [file for path in _paths(job.kind, job.settings) for file in (path, *contents(path))]
    started = (job.started_at or job.created_at).timestamp()
    # The change time, since a copy or an unpacked archive can bring an old modification time with it.
    return any(file.stat().st_ctime > started for file in files if os.path.isfile(file))  # noqa: PTH113


def _resume_key(request: NewJob, members: list[NewJob]) -> str:
    paths = [str(path.absolute()) for job in (request, *members) for path in _paths(job.kind, job.settings)]
    return digest_of([version("dimprobe"), request.kind, request.settings, paths])


def _paths(kind_name: str, settings: dict[str, Any]) -> list[Path]:
    return list(filter(None, map(named_path, settings_of(kind_name, settings).inputs())))


def _only_one(config: Config, key: str) -> AcquireReturnProxy:
    """Holding this lock also proves that whoever ran the request before is gone."""
    try:
        return FileLock(config.home / "locks" / f"{key}.lock").acquire(blocking=False)
    except Timeout:
        raise DimprobeError(
            "The same request is running in another process. Wait for it, or stop it."
        ) from None
