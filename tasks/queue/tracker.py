"""Working through the outbox. `main` is the sweeper's process that writes to MLflow."""

import logging
import math
import os
import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from sqlalchemy.exc import DBAPIError

from tasks.config import Config
from tasks.job import Job, LeaseLostError, NotFoundError, State
from tasks.kinds.accounts import overview, probe_results
from tasks.kinds.kind import Finished
from tasks.kinds.registry import kind_named, settings_of
from tasks.queue.child import Child
from tasks.stores import Stores, patiently
from tasks.table.leases import Lease
from tasks.table.outbox import Entry, Logged
from tasks.tracking.mlflow_store import erase_runs, experiment_id, prepare_store
from tasks.tracking.runs import JOB_TAG, Run, Session

log = logging.getLogger(__name__)

_STATUSES = {State.SUCCEEDED: "FINISHED", State.FAILED: "FAILED", State.CANCELLED: "KILLED", "lost": "KILLED"}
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
        """The jobs to log from here. A local one is for its own command, and then for its own home folder."""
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
            for entry in outbox.entries(root_id):
                self._log(entry, lease)
            outbox.release(lease)
        except LeaseLostError:
            return False
        except Exception as error:
            self._put_off(lease, error)
            return False
        del self._failures[root_id]
        return True

    def _put_off(self, lease: Lease, error: Exception) -> None:
        """Each job pauses by itself, so that one that cannot be logged holds up no other."""
        self._failures[lease.job_id] += 1
        tries = self._failures[lease.job_id]
        cause = f"{type(error).__name__}: {error}".replace(
            self._stores.config.tracking_uri, "MLFLOW_TRACKING_URI"
        )
        cause = cause.partition("\n")[0][:500]
        if tries == 1:
            log.info("Cannot log to MLflow yet: %s", cause, exc_info=error, extra={"job_id": lease.job_id})
        pause = min(tries, _MOST_SWEEPS_OF_PAUSE) * self._stores.config.sweep_seconds
        with suppress(LeaseLostError):
            self._stores.outbox.release(lease, error=cause, pause=pause)

    def _log(self, entry: Entry, lease: Lease) -> None:
        jobs = self._stores.jobs
        job, root = jobs.get(entry.job_id), jobs.get(entry.root_id)
        is_study = bool(jobs.member_counts(root.id))
        session = self._session(job, entry.started_at, entry.ended_at, lease)
        attempt_key = f"ended-{session.ended_ms}"
        if is_study or entry.ending in (State.RUNNING, State.SUCCEEDED):
            run = self._run(root, session, root.id)
        else:
            # An attempt that died gets a run of its own. A job that failed keeps the one that it had, and so
            # leaves the key free for a retry. A study has one run through everything.
            formerly = None if entry.ending == "lost" else root.id
            run = self._run(root, session, f"{root.id}/{attempt_key}", formerly)
        logged = Logged(session.experiment_id, run.id)
        if entry.ending == State.RUNNING:
            run.keep_open()
            self._log_results_so_far(job, run)
        elif job.id == root.id and not (is_study and entry.ending == "lost"):
            with run.ending(_STATUSES[entry.ending]):
                _describe_ending(run, job, entry)
                if is_study:
                    self._replace_deleted_members(root, run, lease)
                if entry.ending == State.SUCCEEDED:
                    logged = self._log_outcome(job, run, session.experiment_id)
        else:
            run.keep_open()
            if entry.ending == State.SUCCEEDED:
                logged = self._log_outcome(job, run, session.experiment_id)
            else:
                with run.child(attempt_key, self._title(job)).ending(_STATUSES[entry.ending]) as child:
                    child.params(job.settings)
                    _describe_ending(child, job, entry)
        self._stores.outbox.complete(lease, entry, logged)
        if entry.ending != State.RUNNING:
            log.info("Logged to MLflow run %s", run.id, extra={"job_id": job.id})

    def _session(self, job: Job, started_at: float, ended_at: float, lease: Lease) -> Session:
        inputs = settings_of(job.kind, job.settings).inputs()
        return Session(
            client=self.client,
            experiment_id=experiment_id(self.client, self._stores.config),
            job_id=job.id,
            started_ms=round(started_at * 1000),
            ended_ms=round(ended_at * 1000),
            keep_lease=lambda: self._keep(lease),
            tags=job.tags,
            upload_names={named.text: self._stores.uploads.name_of(named.text) for named in inputs},
        )

    def _run(self, root: Job, session: Session, key: str, formerly: str | None = None) -> Run:
        run = Run(session, key, self._title(root), {JOB_TAG: root.id, "dimprobe.kind": root.kind}, formerly)
        run.params(kind_named(root.kind).params(root.settings))
        run.tags({"dataset": root.treebank, "treebank": root.treebank, "model": root.model})
        run.tags({"dimprobe.name": root.name, "dimprobe.rerun_of": root.rerun_of})
        return run

    def _title(self, job: Job) -> str:
        if job.name and not job.parent_id:
            return job.name
        kind, uploads = kind_named(job.kind), self._stores.uploads
        settings = settings_of(job.kind, job.settings).with_inputs(lambda named: uploads.name_of(named.text))
        return " · ".join(filter(None, [job.name or kind.title(settings), kind.variant(settings)]))

    def _files_at(self, job: Job) -> str:
        if not job.parent_id:
            return ""
        members = [member.id for member in self._stores.jobs.members(job.parent_id)]
        words = re.findall(r"[A-Za-z0-9_]+", job.name or self._title(job))
        return f"members/{members.index(job.id) + 1:0{len(str(len(members)))}}-{'-'.join(words)[:100]}/"

    def _log_results_so_far(self, job: Job, run: Run) -> None:
        kind, stores = kind_named(job.kind), self._stores
        if not job.snapshot:
            return
        with tempfile.TemporaryDirectory(dir=stores.scratch) as copy:
            try:
                checkpoint = stores.artifacts.folder(job)
                if not (outcome := kind.outcome_so_far(settings_of(job.kind, job.settings), checkpoint)):
                    return
                shutil.copytree(checkpoint, copy, dirs_exist_ok=True)
            except (NotFoundError, OSError):
                return  # The next checkpoint took its place, and has an entry of its own.
            if stores.jobs.get(job.id).snapshot == job.snapshot:
                kind.log_children(
                    Finished(outcome, Path(copy), [], self._title(job), self._files_at(job)), run
                )

    def _replace_deleted_members(self, study: Job, run: Run, lease: Lease) -> None:
        """Somebody may have deleted their runs, the study's or the experiment since they were logged."""
        present = run.children()
        for member, stored in self._stores.jobs.members_with_outcomes(study.id):
            if not (stored and member.finished_at):
                continue
            results = probe_results(kind_named(member.kind).outcome_model.model_validate_json(stored))
            if member.run_id != run.id or any(result.run_id not in present for result in results):
                session = self._session(
                    member, member.created_at.timestamp(), member.finished_at.timestamp(), lease
                )
                logged = self._log_outcome(member, self._run(study, session, study.id), session.experiment_id)
                self._stores.outbox.amend(lease, member.id, logged)

    def _log_outcome(self, job: Job, run: Run, experiment: str) -> Logged:
        kind = kind_named(job.kind)
        finished = Finished(
            outcome=kind.outcome_model.model_validate_json(self._stores.jobs.outcome(job.id)),
            folder=self._stores.artifacts.folder(job),
            member_outcomes=[outcome for _, outcome in self._stores.jobs.members_with_outcomes(job.id)],
            title=self._title(job),
            files_at=self._files_at(job),
        )
        outcome = kind.log_children(finished, run)
        if "run_id" in kind.outcome_model.model_fields:
            outcome = outcome.model_copy(update={"run_id": run.id})
        results = probe_results(outcome)
        if job.parent_id is None:
            run.tags({"notes": " ".join(getattr(outcome, "notes", ())) or None})
            for result in results:
                run.dataset(result.treebank, result.data_hash, job.treebank or result.treebank)
            if results:
                run.describe(overview(results, experiment))
            kind.log(replace(finished, outcome=outcome), run)
        else:
            run.artifacts(finished.folder, subfolders=False, under=finished.files_at)
        return Logged(
            experiment, run.id, outcome.model_dump_json(), [each.run_id for each in results if each.run_id]
        )

    def _keep(self, lease: Lease) -> None:
        if time.monotonic() > self._renewed + self._stores.config.lease_seconds / 10:
            self._stores.outbox.renew(lease)
            self._renewed = time.monotonic()


def _describe_ending(run: Run, job: Job, entry: Entry) -> None:
    run.tags({"dataset": job.treebank, "treebank": job.treebank, "model": job.model})
    run.tags(
        {"dimprobe.attempt": entry.attempt, "dimprobe.ending": entry.ending, "dimprobe.error": entry.error}
    )
    if not entry.error:
        run.untag("dimprobe.error")


def main(config: Config, pipe: Connection) -> None:
    """It is sent the id of the one local job to follow, or None to work for the service."""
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
        time.sleep(_POLL_SECONDS)


def start_tracker(config: Config, only: str | None = None) -> Child:
    child = Child(__name__, config)
    child.pipe.send(only)
    return child
