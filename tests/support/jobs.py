"""Backends for tests, and a look at what reached MLflow."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

from probing.schema.probe_request import ProbeSettings
from probing.studies.request import StudySettings
from tasks.config import Config
from tasks.planning import plan
from tasks.queue.backend import Backend
from tasks.table.job_store import LeaseStore
from tests.support.secrets import TOKEN


def read_from(model, environment):
    """What a process would read whose only settings are these."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("DIMPROBE_", "MLFLOW_"))]:
            patch.delenv(name)
        for name, value in environment.items():
            patch.setenv(name, str(value))
        return model()


def make_backend(home, **environment):
    return Backend(read_from(Config, {"DIMPROBE_HOME": home, "DIMPROBE_TOKEN": TOKEN, **environment}))


def add_job(backend, kind="probe", settings=None, **options):
    """Store a job without telling a broker."""
    request, members = plan(kind, settings or ProbeSettings(dataset="sample"), 60, lambda named: named.text)
    return backend.jobs.add(request, members, reserve=backend.artifacts.reserve, **options)


def add_study(backend, members=3):
    settings = StudySettings(datasets=["sample"], models=[f"model-{number}" for number in range(members)])
    study = add_job(backend, "study", settings)
    return study, backend.jobs.members(study.id)


def claim(backend, job):
    return backend.leases.claim(job.id, "a worker")[1]


def claim_and_vanish(backend, job):
    """A lease that has run out already."""
    return LeaseStore(backend.engine, lease_seconds=-1).claim(job.id, "doomed")[1]


def runs_of(mlflow, job_id):
    """The top-level runs that name this job, and all the runs under them."""
    experiments = [experiment.experiment_id for experiment in mlflow.search_experiments()]
    tagged = mlflow.search_runs(experiments, f"tags.`dimprobe.job` = '{job_id}'")
    parents = [run for run in tagged if "mlflow.parentRunId" not in run.data.tags]
    children = [
        child
        for parent in parents
        for child in mlflow.search_runs(experiments, f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    ]
    return parents, children


def statuses(runs):
    return dict(Counter(run.info.status for run in runs))


def history(mlflow, run_id, key):
    return sorted((point.step, point.value) for point in mlflow.get_metric_history(run_id, key))


def logged_result(mlflow, run_id, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return json.loads(Path(mlflow.download_artifacts(run_id, "result.json", str(folder))).read_text())
