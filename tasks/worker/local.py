"""Running a job in this process, without the queue.

It is in the job table like any other, marked `local`: it may read any path and load pickles, so no worker
takes it. It counts as alive while this process holds its lock.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, FileLock, Timeout
from sqlalchemy.exc import OperationalError

from probing import __version__
from probing.errors import DimprobeError
from probing.io.disk import digest_of
from probing.outcomes.base import Outcome
from probing.progress import Progress, no_progress
from probing.schema.fields import Input, Settings
from tasks.config import Config
from tasks.job import Job, LeaseLostError, NewJob, State, WrongStateError
from tasks.kinds import kind_named, settings_of
from tasks.planning import UNFILED, Filing, plan
from tasks.queue.child import Child
from tasks.queue.tracker import Tracker, start_tracker
from tasks.storage.artifacts import staging
from tasks.storage.inputs import contents, named_path, with_whole_id
from tasks.stores import Stores, patiently
from tasks.table.database import storable
from tasks.table.job_store import Position
from tasks.worker.job_process import explain
from tasks.worker.workspace import Workspace

_REPORT_SECONDS = 0.5
_QUICK_SECONDS = 10
"""A job that ends sooner than this gets no process for logging it as it goes."""


@dataclass(frozen=True)
class LocalRun:
    outcome: Any
    """The kind's outcome model, with MLflow's run ids if `job.logged`."""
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
    filing: Filing = UNFILED,
    rerun_of: str | None = None,
    on_answer: Callable[[Outcome], None] | None = None,
    log_later: bool = False,
) -> LocalRun:
    """Run a job and log it. A study does only what its last run left undone, unless `fresh` is set.

    `on_answer` is given a new outcome before its figures are drawn and MLflow is written, so without run ids.
    With `log_later`, MLflow is left to `log_in_background`.
    """
    with closing(Stores(config.model_copy(update={"data_dirs": ()}))) as stores, ExitStack() as held:

        def admit(named: Input) -> str:
            text = with_whole_id(named, lambda start: stores.jobs.find(start).id)
            stores.check_reference(replace(named, text=text))
            return text

        def hold(job_id: str) -> None:
            stores.artifacts.reserve(job_id)
            held.enter_context(stores.command_lock(job_id))

        columns = {"local": True, "workdir": storable(str(Path.cwd())), "rerun_of": rerun_of}
        request, members = plan(
            kind, settings, config.time_limit, admit, filing, stores.uploads.name_of, **columns
        )
        key = _resume_key(config, request, members) if kind_named(kind).resumes else None
        if key:
            held.enter_context(_only_one(config, key))
        stores.end_abandoned()
        job = (key and _take_up(stores, key, request, fresh, hold)) or stores.jobs.add(
            request, members, idempotency_key=key, reserve=hold
        )
        log = held.enter_context(_tracked_meanwhile(stores, job.id, progress, is_awaited=not log_later))
        try:
            _run_members(stores, job, progress, allow_pickle)
            _run(stores, job, progress, allow_pickle, on_answer)
        except (KeyboardInterrupt, DimprobeError):
            stores.jobs.end(job.id, State.CANCELLED)
            # An open run must be closed now. Otherwise the error message does not wait for MLflow.
            if stores.jobs.get(job.id).run_id:
                log()
            raise
        if not log_later:
            log()
        job = stores.jobs.get(job.id)
        outcome = kind_named(kind).outcome_model.model_validate_json(stores.jobs.outcome(job.id))
        return LocalRun(outcome, stores.artifacts.folder(job), job)


@contextmanager
def _tracked_meanwhile(
    stores: Stores, job_id: str, progress: Progress, is_awaited: bool
) -> Iterator[Callable[[], None]]:
    """Show a job in MLflow as it goes, from another process, so that the work never waits for MLflow.

    Yields a function that logs the job's end. The process starts at once if that saves this one from importing
    MLflow.
    """
    children: list[Child] = []
    delay = 0 if is_awaited and "mlflow" not in sys.modules else _QUICK_SECONDS
    timer = threading.Timer(delay, lambda: children.append(start_tracker(stores.config, job_id)))

    def started() -> list[Child]:
        timer.cancel()
        timer.join()
        return children

    def log() -> None:
        progress("logging", 0, 1)
        if not any(_has_finished(child, job_id) for child in started()):
            Tracker(stores).finish(job_id)
        progress("logging", 1, 1)

    timer.start()
    try:
        yield log
    finally:
        for child in started():
            child.kill()


def _has_finished(tracker: Child, job_id: str) -> bool:
    """Ask the tracker to log the job's end, and wait for it. False if it has died."""
    with suppress(EOFError, OSError):
        tracker.pipe.send(job_id)
        return tracker.pipe.recv() is None
    return False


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


def _run(
    stores: Stores,
    job: Job,
    progress: Progress,
    allow_pickle: bool,
    on_answer: Callable[[Outcome], None] | None = None,
) -> None:
    claimed = stores.leases.claim(job.id, "local", local=True)
    if claimed is None:
        return  # It succeeded in an earlier run, or was cancelled.
    job, lease = claimed
    reported = 0.0

    def report(stage: str, done: int, total: int) -> None:
        """Progress goes to the job table too, which is how a cancellation is noticed."""
        nonlocal reported
        progress(stage, done, total)
        if time.monotonic() > reported + _REPORT_SECONDS:
            with suppress(OperationalError):
                stores.leases.renew(lease, Position(stage, int(done), int(total)))
            reported = time.monotonic()

    try:
        with staging(stores.scratch) as scratch:
            outcome = Workspace(stores, job, lease, scratch, report, allow_pickle, on_answer).run()
    except LeaseLostError:
        raise DimprobeError(f"Job {job.id} was cancelled.") from None
    except Exception as error:
        failure = explain(error, job.id)
        stores.leases.fail(lease, failure.message, failure.field)
        raise DimprobeError(failure.message, field=failure.field) from error
    patiently(lambda: stores.leases.succeed(lease, outcome))


def _take_up(
    stores: Stores, key: str, request: NewJob, fresh: bool, hold: Callable[[str], None]
) -> Job | None:
    """Queue again what the last run of this request left undone, or disown that run if it is out of date."""
    job = stores.jobs.replay(key, request)
    if job is None:
        return None
    if fresh or any(_inputs_changed(each) for each in stores.jobs.members(job.id) or [job] if each.snapshot):
        stores.jobs.forget_key(key)
        return None
    hold(job.id)
    with suppress(WrongStateError):  # Nothing failed.
        stores.jobs.retry(job.id)
    return job


def _inputs_changed(job: Job) -> bool:
    files = [file for path in _paths(job.kind, job.settings) for file in (path, *contents(path))]
    started = (job.started_at or job.created_at).timestamp()
    # The change time, since a copy or an unpacked archive can bring an old modification time with it.
    return any(file.stat().st_ctime > started for file in files if os.path.isfile(file))  # noqa: PTH113


def _resume_key(config: Config, request: NewJob, members: list[NewJob]) -> str:
    paths = [str(path.absolute()) for job in (request, *members) for path in _paths(job.kind, job.settings)]
    filed = [request.name, request.tags, request.rerun_of]
    return digest_of([__version__, str(config.home), request.kind, request.settings, filed, paths])


def _paths(kind_name: str, settings: dict[str, Any]) -> list[Path]:
    return list(filter(None, map(named_path, settings_of(kind_name, settings).inputs())))


def _only_one(config: Config, key: str) -> AcquireReturnProxy:
    try:
        return FileLock(config.home / "locks" / f"{key}.lock").acquire(blocking=False)
    except Timeout:
        raise DimprobeError(
            "The same request is running in another process. Wait for it, or stop it."
        ) from None
