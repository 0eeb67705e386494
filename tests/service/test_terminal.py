"""On a terminal, MLflow is written to behind the prompt, and nothing is lost if that is cut short."""

import re
import shlex
import sys
from contextlib import closing
from unittest.mock import Mock

import pytest
from mlflow import MlflowClient

from tasks.config import Config
from tasks.stores import Stores
from tests.support.servers import free_port, wait_for
from tests.support.stack import tiny_request
from tests.support.terminal import terminal

RUN = ["run", "tiny", "--model", "tiny.npy", "-k", "3", "--min-types", "5", "--bootstrap", "0"]
TYPED = [sys.executable, "-m", "service.cli", *RUN]


@pytest.fixture
def stores(tmp_path, monkeypatch, tracking_uri):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DIMPROBE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    tiny_request(tmp_path)
    with closing(Stores(Config())) as stores:
        yield stores


@pytest.fixture
def cut_short(stores, dimprobe, monkeypatch):
    """A job whose background process never came to anything."""
    with monkeypatch.context() as typed:
        typed.setattr("service.cli.place.is_typed_at_a_prompt", lambda: True)
        typed.setattr("tasks.queue.finishing.log_in_background", Mock())
        job = job_named_in(dimprobe(*RUN).stderr, stores)
    assert (job.state, job.logged, stores.artifacts.report(job).exists()) == ("succeeded", False, True)
    return job


def job_named_in(output, stores):
    return stores.jobs.get(re.search(r"Job: (\w+)", output)[1])


def assert_finished(stores, job_id):
    job = stores.jobs.get(job_id)
    assert job.logged
    assert "report.html" in {each.path for each in MlflowClient().list_artifacts(job.run_id)}
    (result,) = stores.outcome(job_id).results
    assert "scatter.png" in {each.path for each in MlflowClient().list_artifacts(result.run_id)}


def test_a_typed_run_is_finished_after_its_terminal_has_closed(stores):
    with terminal(TYPED) as screen:
        output = "".join(screen)
    assert "follows in a few seconds" in output
    job = job_named_in(output, stores)
    wait_for(lambda: stores.jobs.get(job.id).logged, "MLflow")
    assert_finished(stores, job.id)


@pytest.mark.parametrize(
    "command",
    [["sh", "-c", f"{shlex.join(TYPED)} && true"], [*TYPED, "--out", "files"]],
    ids=["script", "out"],
)
def test_a_script_on_a_terminal_and_out_leave_everything_in_place(stores, command):
    with terminal(command) as screen:
        output = "".join(screen)
    assert "follows in a few seconds" not in output
    assert_finished(stores, job_named_in(output, stores).id)


def test_the_next_run_logs_one_that_was_cut_short(stores, dimprobe, cut_short):
    assert dimprobe(*RUN, "--out", "at-once").exit_code == 0
    assert_finished(stores, cut_short.id)


def test_waiting_for_a_job_that_was_cut_short_finishes_it(stores, dimprobe, cut_short):
    assert dimprobe("results", cut_short.id, "--wait").exit_code == 0
    assert_finished(stores, cut_short.id)


def test_the_figures_do_not_wait_for_mlflow(stores, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    with terminal(TYPED) as screen:
        job = job_named_in("".join(screen), stores)
    wait_for(lambda: stores.jobs.get(job.id).tracking_error, "the failure to log")
    assert stores.artifacts.report(job)
