"""The ids of a job's runs, from when they exist until they are filled and its stored outcome names them.

They are noted beside its files. MLflow has them too, so a note that is lost does no harm.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from probing.io.disk import digest_of, replacing
from probing.schema.results import Result
from tasks.job import Job
from tasks.kinds.kind import probe_results, with_run_id
from tasks.stores import Stores

_NOTE = "runs.json"


def note_ids(stores: Stores, job: Job, parent_run: str, results: Sequence[Result]) -> None:
    if results:
        with replacing(stores.artifacts.place(job.id) / _NOTE, alone=True) as draft:
            draft.write_text(json.dumps({_key(parent_run, result): result.run_id for result in results}))


def outcome_with_ids(stores: Stores, job: Job) -> str:
    """The job's outcome as JSON, with the id of every run that exists by now."""
    if job.logged or not job.run_id:
        return stores.jobs.outcome(job.id)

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
    return outcome.model_copy(update={"results": results} if results else {}).model_dump_json()


def _key(parent_run: str, result: Result) -> str:
    """A retry has another parent, and may find other data or weights."""
    return digest_of([parent_run, result.folder, result.data_hash, result.model_revision])
