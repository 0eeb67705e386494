"""Turning the events of the outbox into MLflow runs. `main` is the sweeper's process that does so."""

import json
import logging
import math
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from filelock import FileLock
from sqlalchemy.exc import DBAPIError

from probing.io.disk import digest_of, replacing
from probing.outcomes.base import Outcome
from probing.outcomes.folders import read_if_there
from probing.schema.fields import Input, Role, last_part
from probing.schema.results import Result, Undrawn, leading_curves
from probing.wording import excerpt
from tasks.config import Config
from tasks.job import Job, LeaseLostError, NotFoundError, State, is_job_id
from tasks.kinds import PROBE, Finished, kind_named, probe_results, settings_of, with_run_id
from tasks.queue.child import Child
from tasks.storage.artifacts import REPORT, staging
from tasks.stores import Stores, patiently
from tasks.table.job_store import Lease
from tasks.table.outbox import Event, Logged
from tasks.tracking.runs import (
    ENDING_TAG,
    JOB_TAG,
    Run,
    Session,
    as_markdown,
    erase_runs,
    experiment_id,
    overview,
    prepare_store,
)

_STATUSES = {State.SUCCEEDED: "FINISHED", State.FAILED: "FAILED", State.CANCELLED: "KILLED", "lost": "KILLED"}
_RUNNING = "The job is running, and has no report yet."
_ENDINGS = {
    State.FAILED: "The job failed.",
    State.CANCELLED: "The job was cancelled.",
    "lost": "The job lost this attempt, and was queued again.",
}
# A file beside a job's own that has its run ids, until its stored outcome does.
_NOTE = "runs.json"

_LONGEST_VERDICT = 1500


@dataclass(frozen=True)
class Recorder:
    """Logs one job and its members, under the outbox's lease on that job."""

    stores: Stores
    client: Any
    experiment_id: str
    lease: Lease
    keep_lease: Callable[[], None]

    def record(self, event: Event) -> Logged:
        jobs = self.stores.jobs
        job, root = jobs.get(event.job_id), jobs.get(event.root_id)
        is_study = bool(jobs.member_counts(root.id))
        session = self._session(job, event.started_at, event.ended_at)
        attempt_key = f"ended-{session.ended_ms}"
        if is_study or event.ending in (State.RUNNING, State.SUCCEEDED):
            run = self._run(root, session, root.id)
            self.stores.outbox.opened(self.lease, job.id, Logged(self.experiment_id, run.id))
        else:
            # A lost attempt gets a run of its own. A job that failed keeps the run that it had, whose key is then
            # free for a retry. A study has one run throughout.
            formerly = None if event.ending == "lost" else root.id
            run = self._run(root, session, f"{root.id}/{attempt_key}", formerly)

        logged = Logged(self.experiment_id, run.id)
        if event.ending in (State.FAILED, State.CANCELLED):
            run.describe_children(
                f"{_ENDINGS[event.ending]} It saved this result first, but wrote no report."
            )
        if event.ending == State.RUNNING:
            run.describe(_RUNNING)
            run.describe_children(_RUNNING)
            self._log_results_so_far(job, run)
        elif job.id == root.id and not (is_study and event.ending == "lost"):
            with run.ending(_STATUSES[event.ending]):
                _describe_ending(run, job, event)
                if is_study:
                    self._replace_deleted_members(root, run)
                if event.ending == State.SUCCEEDED:
                    logged = self._log_outcome(job, run)
        else:
            if event.ending == State.SUCCEEDED:
                logged = self._log_outcome(job, run)
            else:
                with run.child(attempt_key, self._title(job)).ending(_STATUSES[event.ending]) as child:
                    child.params(job.settings)
                    _describe_ending(child, job, event)
            run.keep_open()
        return logged

    def _session(self, job: Job, started_at: float, ended_at: float) -> Session:
        inputs = settings_of(job.kind, job.settings).inputs()
        return Session(
            client=self.client,
            experiment_id=self.experiment_id,
            job_id=job.id,
            started_ms=round(started_at * 1000),
            ended_ms=round(ended_at * 1000),
            keep_lease=self.keep_lease,
            tags=job.tags,
            upload_names={named.text: self.stores.uploads.name_of(named.text) for named in inputs},
        )

    def _run(self, root: Job, session: Session, key: str, formerly: str | None = None) -> Run:
        run = Run(session, key, self._title(root), {JOB_TAG: root.id, "dimprobe.kind": root.kind}, formerly)
        run.params(kind_named(root.kind).params(root.settings))
        run.tags({**_input_tags(root), "dimprobe.name": root.name, "dimprobe.rerun_of": root.rerun_of})
        return run

    def _title(self, job: Job) -> str:
        given = job.name if job.name != job.kind else None  # A study with no name is called "study".
        if given:  # A member's name already has all that tells it from the study's other members.
            return given
        kind = kind_named(job.kind)
        settings = settings_of(job.kind, job.settings).with_inputs(self._readable)
        return " · ".join(filter(None, [settings.title(), kind.variant(settings)]))

    def _readable(self, named: Input) -> str:
        """An input for a title: an upload by its name, and a stored probe by its dataset and its model."""
        name_of = self.stores.uploads.name_of
        with suppress(NotFoundError):
            if named.role is Role.RESULT and is_job_id(named.text):
                probe = self.stores.jobs.get(named.text)
                return " · ".join(last_part(name_of(each or "")) for each in (probe.dataset, probe.model))
        return name_of(named.text)

    def _files_at(self, job: Job) -> str:
        """The folder of the job's report among its run's artifacts, or a member's among its study's."""
        if not job.parent_id:
            return ""
        members = [member.id for member in self.stores.jobs.members(job.parent_id)]
        words = re.findall(r"[A-Za-z0-9_]+", job.name or self._title(job))
        return f"members/{members.index(job.id) + 1:0{len(str(len(members)))}}-{'-'.join(words)[:100]}/"

    def _log_results_so_far(self, job: Job, run: Run) -> None:
        with staging(self.stores.scratch) as copy:
            if outcome := self._copy_checkpoint(job, copy):
                self._log_children(job, self._finished(job, outcome, copy), run)
            # If the job succeeds meanwhile, stop early. The event of its success logs the rest.
            run.keep_open(until=lambda: self.stores.jobs.get(job.id).state == State.SUCCEEDED)

    def _copy_checkpoint(self, job: Job, copy: Path) -> Any:
        """Copy the job's checkpoint and return its outcome. None if it has none, or a newer one took its place."""
        settings = settings_of(job.kind, job.settings)
        try:
            checkpoint = self.stores.artifacts.folder(job)
            if outcome := kind_named(job.kind).outcome_so_far(settings, checkpoint):
                shutil.copytree(checkpoint, copy, dirs_exist_ok=True)
        except (NotFoundError, OSError):
            return None
        return outcome if self.stores.jobs.get(job.id).snapshot == job.snapshot else None

    def _replace_deleted_members(self, study: Job, run: Run) -> None:
        """Log again the members whose runs, or whose study's run or experiment, somebody has deleted."""
        present = run.children()
        for member in self.stores.jobs.members(study.id):
            if not (member.state == State.SUCCEEDED and member.finished_at):
                continue
            results = probe_results(self.stores.outcome(member.id))
            if member.run_id != run.id or any(result.run_id not in present for result in results):
                session = self._session(member, member.created_at.timestamp(), member.finished_at.timestamp())
                parent = self._run(study, session, study.id)
                logged = self._log_outcome(member, parent)
                parent.keep_open()
                self.stores.outbox.amend(self.lease, member.id, logged)

    def _finished(self, job: Job, outcome: Any, folder: Path) -> Finished:
        members = [stored for _, stored in self.stores.jobs.members_with_outcomes(job.id)]
        return Finished(outcome, folder, members, self._title(job))

    def _log_children(self, job: Job, finished: Finished, run: Run) -> Any:
        outcome = kind_named(job.kind).log_children(finished, run)
        if not finished.member_outcomes:
            _note_ids(self.stores, job, run.id, probe_results(outcome))
        return with_run_id(outcome, run.id)

    def _log_outcome(self, job: Job, run: Run) -> Logged:
        finished = self._finished(job, self.stores.outcome(job.id), self.stores.artifacts.folder(job))
        files_at = self._files_at(job)
        report = f"[Report]({run.page(files_at + REPORT)})"
        run.describe_children(report)
        outcome = self._log_children(job, finished, run)
        results = probe_results(outcome)
        if job.parent_id:
            run.artifacts(finished.folder, subfolders=False, under=files_at)
        else:
            run.tags({"notes": " ".join(outcome.notes) or None, **outcome.tags()})
            for name, digest in outcome.data_used().items():
                run.dataset(name, digest, job.dataset or name)
            if results:
                links = overview(results, self.experiment_id, run.page(REPORT))
            else:
                links = report if self.stores.artifacts.report(job) else "The job succeeded."
            run.describe(links, excerpt(as_markdown(" ".join(outcome.verdict.split())), _LONGEST_VERDICT))
            run.metrics(outcome.metrics())
            # A probe's results have their folders in their own runs.
            run.artifacts(finished.folder, subfolders=job.kind != PROBE.name)
        result_runs = [result.run_id for result in results if result.run_id]
        lead_curve = ",".join(leading_curves(results))
        return Logged(self.experiment_id, run.id, outcome.model_dump_json(), result_runs, lead_curve)


def _input_tags(job: Job) -> dict[str, str | None]:
    return {"dataset": job.dataset, "model": job.model}


def _describe_ending(run: Run, job: Job, event: Event) -> None:
    run.tags({**_input_tags(job), "dimprobe.attempt": event.attempt, ENDING_TAG: event.ending})
    if event.ending in _ENDINGS:
        run.describe(f"{_ENDINGS[event.ending]} {as_markdown(event.error or '')}".strip())
    if event.error:
        run.tags({"dimprobe.error": event.error})
    else:
        run.untag("dimprobe.error")


def _note_ids(stores: Stores, job: Job, parent_run: str, results: Sequence[Result]) -> None:
    if results:
        with replacing(stores.artifacts.place(job.id) / _NOTE, alone=True) as draft:
            draft.write_text(json.dumps({_key(parent_run, result): result.run_id for result in results}))


def outcome_with_ids(stores: Stores, job: Job) -> Outcome:
    """The job's outcome, with the id of every run that exists by now."""
    if job.logged or not job.run_id:
        return stores.outcome(job.id)

    @cache
    def noted(job_id: str) -> dict[str, str]:
        with suppress(FileNotFoundError):
            return json.loads((stores.artifacts.place(job_id) / _NOTE).read_text())
        return {}

    outcome = with_run_id(stores.outcome(job.id), job.run_id)
    # A study's results are noted with the members that found them.
    results = [
        with_run_id(result, noted(result.job_id or job.id).get(_key(job.run_id, result), result.run_id))
        for result in probe_results(outcome)
    ]
    return outcome.model_copy(update={"results": results} if results else {})


def _key(parent_run: str, result: Result) -> str:
    """A result's key in the note.

    It has the parent and the data's hash, since a retry may find other data or weights.
    """
    return digest_of([parent_run, result.folder, result.data_hash, result.model_revision])


log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_MOST_SWEEPS_OF_PAUSE = 8


class Tracker:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._failures: Counter[str] = Counter()
        self._renewed = 0.0

    @cached_property
    def client(self) -> Any:
        return prepare_store(self._stores.config)

    def due(self) -> Iterator[Job]:
        """The jobs to log from here. A local job is left to its own command, and after that to its own home folder."""
        stores = self._stores
        for root_id in stores.outbox.due():
            with suppress(NotFoundError):
                job = stores.jobs.get(root_id)
                if not job.local or (job.state.is_final and stores.is_left_here(job)):
                    yield job

    def erase(self) -> bool:
        """Delete the runs of some deleted jobs. False once there are none."""
        job_ids = self._stores.outbox.due_erasures(limit=20)
        for job_id in job_ids:
            self._stores.artifacts.discard(job_id)  # In case the deletion was killed before it got to them.
            erase_runs(self.client, self._stores.config, job_id)
            self._stores.outbox.erased(job_id)
        return bool(job_ids)

    def catch_up(self, root_id: str, *, force: bool = False) -> bool:
        """Log what the outbox has on a job and its members. False if that failed, or another process is at it."""
        outbox = self._stores.outbox
        lease = outbox.claim(root_id, force=force)
        if lease is None:
            return False
        try:
            for event in outbox.events(root_id):
                self._log(event, lease)
            outbox.release(lease)
        except LeaseLostError:
            return False
        except Exception as error:
            self._put_off(lease, error)
            return False
        del self._failures[root_id]
        return True

    def finish(self, job_id: str) -> None:
        """Log a local job that has ended, and then whatever earlier local runs could not."""
        if self.catch_up(job_id, force=True):
            for earlier in self.due():
                if earlier.local:
                    self.catch_up(earlier.id)

    def _put_off(self, lease: Lease, error: Exception) -> None:
        """Record the error and pause this job alone, so that one that cannot be logged holds up no other."""
        self._failures[lease.job_id] += 1
        tries = self._failures[lease.job_id]
        message = str(error).replace(self._stores.config.tracking_uri, "MLFLOW_TRACKING_URI")
        cause = f"{type(error).__name__}: {message}".partition("\n")[0][:500]
        if tries == 1:
            log.info("Cannot log to MLflow yet: %s", cause, exc_info=error, extra={"job_id": lease.job_id})
        pause = min(tries, _MOST_SWEEPS_OF_PAUSE) * self._stores.config.sweep_seconds
        with suppress(LeaseLostError):
            self._stores.outbox.release(lease, error=cause, pause=pause)

    def _log(self, event: Event, lease: Lease) -> None:
        if event.ending == State.SUCCEEDED:
            draw_if_undrawn(self._stores, self._stores.jobs.get(event.job_id))
        experiment = experiment_id(self.client, self._stores.config)
        recorder = Recorder(self._stores, self.client, experiment, lease, lambda: self._keep(lease))
        logged = recorder.record(event)
        self._stores.outbox.complete(lease, event, logged)
        if event.ending != State.RUNNING:
            log.info("Logged to MLflow run %s", logged.run_id, extra={"job_id": event.job_id})

    def _keep(self, lease: Lease) -> None:
        if time.monotonic() > self._renewed + self._stores.config.lease_seconds / 10:
            self._stores.outbox.renew(lease)
            self._renewed = time.monotonic()


def draw_if_undrawn(stores: Stores, job: Job) -> None:
    """Release 0.2 could end a local probe before its figures were drawn. Draw them now, once."""
    if not (job.local and job.state == State.SUCCEEDED and stores.artifacts.is_reserved(job)):
        return
    folder = stores.artifacts.folder(job)
    with FileLock(stores.artifacts.place(job.id) / "drawing.lock"):
        if undrawn := read_if_there(Undrawn, folder / "undrawn.json"):
            from probing.report.pages import draw_result  # noqa: PLC0415 (Matplotlib)

            outcome = stores.outcome(job.id)
            for result in outcome.results:
                if plots := undrawn.plots.get(result.folder):
                    draw_result(result, plots, folder / result.folder)
            outcome.write_report(folder)
            (folder / "undrawn.json").unlink()


def main(config: Config, pipe: Connection) -> None:
    """The tracker's process. The pipe brings None for the service, or a local job's id and later word of its end."""
    if only := pipe.recv():
        logging.disable()  # The command itself says how logging went.
    stores = patiently(lambda: Stores(config))
    tracker = Tracker(stores)
    # Open the store now, so that the first job need not wait. If that fails, logging it will say why.
    with suppress(Exception):
        _ = tracker.client
    # Jobs and status requests come first.
    os.nice(5)
    erase_at = math.inf if only else 0.0
    while True:
        # The sweeper reports a database that is down.
        with suppress(DBAPIError):
            for root_id in {only} & {*stores.outbox.due()} if only else (job.id for job in tracker.due()):
                tracker.catch_up(root_id)
        if time.monotonic() > erase_at:
            try:
                tracker.erase()
            except Exception as error:
                log.warning("Cannot delete runs in MLflow yet: %s", type(error).__name__)
                erase_at = time.monotonic() + _MOST_SWEEPS_OF_PAUSE * config.sweep_seconds
        with suppress(EOFError):  # The parent is gone, and this process is about to follow.
            if pipe.poll(_POLL_SECONDS):
                tracker.finish(pipe.recv())
                pipe.send(None)


def start_tracker(config: Config, only: str | None = None) -> Child:
    child = Child(__name__, config)
    child.pipe.send(only)
    return child
