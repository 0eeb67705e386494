"""Working through the outbox. `main` is the sweeper's process that writes to MLflow."""

import logging
import os
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Any

from sqlalchemy.exc import DBAPIError

from tasks.config import Config
from tasks.job import Job, LeaseLostError, State
from tasks.kinds.kind import Finished
from tasks.kinds.registry import kind_named, settings_of
from tasks.stores import Stores, patiently
from tasks.table.leases import Lease
from tasks.table.outbox import Entry
from tasks.tracking.mlflow_store import experiment_id, prepare_store
from tasks.tracking.runs import Run, Session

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
        session = Session(
            client=self.client,
            experiment_id=experiment_id(self.client, self._stores.config),
            job_id=job.id,
            started_ms=round(entry.started_at * 1000),
            ended_ms=round(entry.ended_at * 1000),
            keep_lease=lambda: self._keep(lease),
        )
        # A study keeps one run through every retry. Any other job's attempts get a run each.
        is_study = bool(jobs.member_counts(root.id))
        attempt_key = f"ended-{session.ended_ms}"
        key = root.id if is_study or entry.ending == State.SUCCEEDED else f"{root.id}/{attempt_key}"
        if is_study:
            session = replace(session, started_ms=round(root.created_at.timestamp() * 1000))
        run = Run(session, key, _title(root), {"dimprobe.job": root.id, "dimprobe.kind": root.kind})
        run.params(root.settings)
        outcome = None
        if job.id == root.id and not (is_study and entry.ending == "lost"):
            with run.ending(_STATUSES[entry.ending]):
                _describe_ending(run, job, entry)
                if entry.ending == State.SUCCEEDED:
                    outcome = self._log_outcome(job, run)
        else:
            run.keep_open()
            if entry.ending == State.SUCCEEDED:
                outcome = self._log_outcome(job, run)
            else:
                with run.child(attempt_key, _title(job)).ending(_STATUSES[entry.ending]) as child:
                    child.params(job.settings)
                    _describe_ending(child, job, entry)
        self._stores.outbox.complete(lease, entry, session.experiment_id, run.id, outcome)
        log.info("Logged to MLflow run %s", run.id, extra={"job_id": job.id})

    def _log_outcome(self, job: Job, run: Run) -> str:
        kind = kind_named(job.kind)
        finished = Finished(
            outcome=kind.outcome_model.model_validate_json(self._stores.jobs.outcome(job.id)),
            folder=self._stores.artifacts.folder(job),
            member_outcomes=[outcome for _, outcome in self._stores.jobs.members_with_outcomes(job.id)],
        )
        outcome = kind.log_children(finished, run)
        if "run_id" in kind.outcome_model.model_fields:
            outcome = outcome.model_copy(update={"run_id": run.id})
        if job.parent_id is None:
            run.tags({"notes": " ".join(getattr(outcome, "notes", ())) or None})
            kind.log(replace(finished, outcome=outcome), run)
        else:
            run.artifacts(finished.folder, subfolders=False, under=f"members/{job.id}")
        return outcome.model_dump_json()

    def _keep(self, lease: Lease) -> None:
        if time.monotonic() > self._renewed + self._stores.config.lease_seconds / 10:
            self._stores.outbox.renew(lease)
            self._renewed = time.monotonic()


def _title(job: Job) -> str:
    return kind_named(job.kind).title(settings_of(job.kind, job.settings))


def _describe_ending(run: Run, job: Job, entry: Entry) -> None:
    run.tags(
        {
            "dataset": job.treebank,
            "treebank": job.treebank,
            "model": job.model,
            "dimprobe.attempt": entry.attempt,
        }
    )
    run.tags({"dimprobe.ending": entry.ending, "dimprobe.error": entry.error or ""})


def main(config: Config, _pipe: Connection) -> None:
    stores = patiently(lambda: Stores(config))
    tracker = Tracker(stores)
    # Open the store now, so that the first job need not wait. If that fails, logging it will say why.
    with suppress(Exception):
        _ = tracker.client
    # Jobs and status requests come first.
    os.nice(5)
    while True:
        # The sweeper reports a database that is down.
        with suppress(DBAPIError):
            for root_id in stores.outbox.due():
                tracker.catch_up(root_id)
        time.sleep(_POLL_SECONDS)
