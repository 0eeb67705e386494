"""Faults on a lab's service: PostgreSQL, Redis, an MLflow server, the API, and a worker with its own disk.

The tests share these processes, and each starts again whatever the one before left dead.
"""

import json
import resource
import signal
import sys
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
import requests

from tasks.queue.backend import Backend
from tasks.queue.broker import connect, make_celery
from tasks.tracking.runs import prepare_store
from tests.support.jobs import history, logged_result, runs_of, statuses
from tests.support.servers import MlflowServer, Postgres, Redis, Relay, wait_for
from tests.support.stack import TELLING_DIMENSION, Api, Stack, Worker, helper_of, tiny_request


@dataclass
class Lab:
    postgres: Postgres
    redis: Redis
    relay: Relay
    """Between Redis and those who use it."""
    mlflow: MlflowServer
    stack: Stack
    worker: Worker
    request: dict

    def held_job(self):
        """A running job that cannot get on or stop by itself, and its suspended process."""
        runner = self.worker.runner()
        runner.suspend()
        job_id = self.stack.submit(self.request)
        self.stack.wait(job_id, state="running")
        return job_id, runner

    def down(self):
        headers = {"Authorization": f"Bearer {self.stack.config.token}"}
        return requests.get(f"{self.stack.url}/readyz", headers=headers, timeout=60).json()["down"]

    def parent_runs(self, job_id):
        return statuses(runs_of(prepare_store(self.stack.config), job_id)[0])

    def assert_one_result(self, job_id, *, dead_attempts=0):
        """In the table, among the artifacts and in MLflow alike."""
        status = self.stack.wait(job_id, state="succeeded", tracking="logged")
        assert status["attempts"] == dead_attempts + 1
        outcome = self.stack.call("GET", f"/probes/{job_id}/results").json()
        (result,) = outcome["results"]
        assert result["dimensions"][0] == TELLING_DIMENSION
        assert (
            self.stack.call("GET", f"/probes/{job_id}/artifacts/{result['folder']}/result.json").json()
            == result
        )

        client = prepare_store(self.stack.config)
        parents, (child,) = runs_of(client, job_id)
        assert statuses(parents) == {"FINISHED": 1} | ({"KILLED": dead_attempts} if dead_attempts else {})
        assert (child.info.status, child.info.run_id) == ("FINISHED", result["run_id"])
        assert child.data.tags["mlflow.parentRunId"] == outcome["run_id"] == status["run_id"]
        assert history(client, result["run_id"], "lbnmi") == list(enumerate(result["curves"]["lbnmi"], 1))
        assert logged_result(client, result["run_id"], self.stack.folder / "got") == result
        return outcome


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    mlflow = MlflowServer(folder)
    with Postgres(folder) as postgres, Redis(folder) as redis, Relay(redis.port) as relay:
        environment = {
            "DIMPROBE_DATABASE_URL": postgres.new_database(),
            "DIMPROBE_BROKER_URL": f"redis://127.0.0.1:{relay.port}/0",
            "MLFLOW_TRACKING_URI": mlflow.url,
            "DIMPROBE_TOKEN": "a-token-for-this-test-only",
        }
        with Stack(folder, **environment) as stack:
            stack.callback(mlflow.launch().kill)
            worker = stack.add_worker(own_home=True)
            stack.api.start()
            request = tiny_request(stack.data)
            uploaded = {field: stack.upload(request[field]) for field in ("dataset", "model")}
            yield Lab(postgres, redis, relay, mlflow, stack, worker, request | uploaded)


@pytest.fixture
def lab(processes):
    for process in (
        processes.postgres,
        processes.redis,
        processes.worker,
        processes.mlflow,
        processes.stack.api,
    ):
        process.start()
    processes.worker.runner().resume()
    return processes


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_message_delivered_twice_runs_its_job_once(lab):
    job_id, runner = lab.held_job()
    with connect(make_celery(lab.stack.config)) as outlet:
        outlet.send(job_id, "cpu")
        outlet.send("0" * 32, "cpu")
    runner.resume()
    wait_for(lambda: lab.redis.client().llen("cpu") == 0, "the worker to take the messages")
    outcome = lab.assert_one_result(job_id)

    lines = [json.loads(line) for line in lab.worker.output().splitlines() if job_id in line]
    assert [line["message"] for line in lines if line["job_id"] == job_id] == [
        "Started attempt 1",
        "Succeeded",
    ]
    wait_for(lambda: "same DIMPROBE_DATABASE_URL" in lab.worker.output(), "a warning about the unknown job")
    # Uploads keep their names, wherever the worker put them.
    assert (outcome["results"][0]["dataset"], outcome["results"][0]["model"]) == (
        "tiny",
        lab.request["model"],
    )
    assert outcome["settings"]["dataset"] == lab.request["dataset"]


def test_a_users_error_fails_the_job_and_keeps_the_worker_warm(lab):
    runner = lab.worker.runner()
    job_id = lab.stack.submit(lab.request | {"attributes": ["Mood"]})
    status = lab.stack.wait(job_id, state="failed", tracking="logged")
    assert (status["error_field"], status["attempts"]) == ("attributes", 1)
    assert "Number" in status["error"]
    assert lab.parent_runs(job_id) == {"FAILED": 1}
    assert lab.worker.runner() == runner


@pytest.mark.parametrize("fault", ["flushed", "restarted"])
def test_jobs_outlast_redis(lab, fault):
    running, runner = lab.held_job()
    waiting = lab.stack.submit(lab.request)
    wait_for(lambda: lab.redis.client().llen("cpu") == 1, "the message")
    jobs = [running, waiting]
    if fault == "flushed":
        lab.redis.client().flushall()
    else:
        lab.redis.kill()
        jobs.append(lab.stack.submit(lab.request))
        assert "broker" in lab.down()
        lab.redis.start()
    runner.resume()
    for job_id in jobs:
        lab.assert_one_result(job_id)


def test_a_worker_whose_job_ends_while_redis_is_down_takes_the_next(lab):
    first, runner = lab.held_job()
    lab.redis.kill()
    runner.resume()
    lab.assert_one_result(first)
    wait_for(lambda: lab.down() == ["broker", "workers"], "the worker not to count")
    second = lab.stack.submit(lab.request)
    assert "broker" in lab.stack.status(second)["waiting"]
    lab.redis.start()
    lab.assert_one_result(second)


def test_a_worker_that_hears_nothing_does_not_count_and_connects_again(lab):
    lab.stack.wait(lab.stack.submit(lab.request), state="succeeded")
    wait_for(lambda: lab.redis.client().info("clients")["blocked_clients"], "the worker to listen")
    before = len(lab.worker.output())
    lab.relay.lose_connections()
    job_id = lab.stack.submit(lab.request)
    wait_for(lambda: lab.stack.status(job_id)["waiting"], "the status to say why it waits")
    lab.assert_one_result(job_id)
    assert "Connecting to the broker again" in lab.worker.output()[before:]


def test_a_finished_job_waits_for_an_api_that_was_killed(lab):
    job_id, runner = lab.held_job()
    lab.stack.api.kill()
    before = len(lab.worker.output())
    runner.resume()
    wait_for(lambda: "The API does not answer" in lab.worker.output()[before:], "the worker to miss the API")
    lab.stack.api.start()
    lab.assert_one_result(job_id)


def test_a_job_outlasts_a_restart_of_the_database(lab):
    job_id, runner = lab.held_job()
    before = len(lab.worker.output())
    lab.postgres.stop()
    wait_for(
        lambda: "Cannot renew the lease" in lab.worker.output()[before:], "the worker to miss the database"
    )
    assert "database" in lab.down()
    lab.postgres.start()
    runner.resume()
    # On a slow machine the restart may outlast the lease.
    lab.assert_one_result(job_id, dead_attempts=lab.stack.wait(job_id, state="succeeded")["attempts"] - 1)


def test_results_outlast_mlflow_at_logging_and_at_submission(lab):
    submitted_before, runner = lab.held_job()
    lab.mlflow.kill()
    submitted_during = lab.stack.submit(lab.request)
    runner.resume()
    for job_id in (submitted_before, submitted_during):
        lab.stack.wait(job_id, state="succeeded", tracking="pending")
        assert lab.stack.call("GET", f"/probes/{job_id}/results").json()["results"][0]["run_id"] is None
    wait_for(lambda: lab.stack.status(submitted_during)["tracking_error"], "the status to say why")
    assert "mlflow" in lab.down()

    lab.mlflow.start()
    for job_id in (submitted_before, submitted_during):
        lab.assert_one_result(job_id)


def test_a_second_sweeper_finishes_the_logging_of_one_that_was_killed(lab):
    job_id, runner = lab.held_job()
    tracker = helper_of(lab.stack.api.pid, "tasks.queue.tracker")
    client = prepare_store(lab.stack.config)
    runner.resume()
    wait_for(lambda: runs_of(client, job_id)[0], "the run to be made")
    tracker.suspend()
    with Api(lab.stack.folder / "second-api.log", lab.stack.environment):
        tracker.kill()
        lab.assert_one_result(job_id)


def test_a_job_cancelled_while_it_computes_leaves_nothing_to_the_next(lab):
    slow = lab.stack.submit(lab.request | {"stability": 1000, "rankings": ["linear"], "bootstrap": 100_000})
    wait_for(lambda: lab.stack.status(slow)["stage"] not in (None, "starting"), "a report of progress")
    lab.stack.call("POST", f"/probes/{slow}/cancel")
    assert lab.assert_one_result(lab.stack.submit(lab.request))["results"][0]["stability"] is None
    assert lab.stack.status(slow)["state"] == "cancelled"


def test_cancelling_stops_a_queued_job_and_one_inside_an_endless_call(lab):
    running, runner = lab.held_job()
    queued = lab.stack.submit(lab.request)
    for job_id in (queued, running):
        assert lab.stack.call("POST", f"/probes/{job_id}/cancel").json()["state"] == "cancelled"
    wait_for(lambda: has_ended(runner), "the job's process to be killed")
    for job_id, attempts in ((queued, 0), (running, 1)):
        assert lab.stack.wait(job_id, state="cancelled", tracking="logged")["attempts"] == attempts
        assert lab.parent_runs(job_id) == {"KILLED": 1}


def test_a_time_limit_stops_a_job_inside_an_endless_call(lab):
    runner = lab.worker.runner()
    runner.suspend()
    status = lab.stack.wait(lab.stack.submit(lab.request, time_limit=1), state="failed")
    assert "time limit of 1 seconds" in status["error"]
    assert (status["attempts"], has_ended(runner)) == (1, True)


def test_a_job_that_kills_its_process_is_tried_three_times(lab):
    job_id, runner = lab.held_job()
    for attempt in (1, 2, 3):
        lab.stack.wait(job_id, state="running", attempts=attempt)
        runner.send_signal(signal.SIGKILL)
        wait_for(lambda: has_ended(runner), "the process to end")
        if attempt < 3:
            (runner := lab.worker.runner()).suspend()
    assert "after 3 attempts" in lab.stack.wait(job_id, state="failed", tracking="logged")["error"]
    assert lab.parent_runs(job_id) == {"KILLED": 2, "FAILED": 1}


def test_sigterm_hands_the_job_back_and_kill_9_costs_an_attempt(lab):
    job_id, runner = lab.held_job()
    assert lab.worker.stop() == 0
    status = lab.stack.status(job_id)
    assert (status["state"], status["attempts"]) == ("queued", 0)
    assert "No worker is running" in status["waiting"]

    (runner := lab.worker.start().runner()).suspend()
    lab.stack.wait(job_id, state="running")
    # The worker alone, not its group: the job's process must notice by itself.
    lab.worker.popen.kill()
    runner.resume()
    wait_for(lambda: has_ended(runner), "the orphan to exit")
    lab.worker.kill()
    lab.worker.start()
    lab.assert_one_result(job_id, dead_attempts=1)


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's memory with prlimit")
def test_a_job_that_exhausts_memory_fails_once_and_the_worker_goes_on(lab):
    lab.stack.wait(lab.stack.submit(lab.request), state="succeeded")
    runner = lab.worker.runner()
    limit = runner.memory_info().vms + 2**29
    runner.rlimit(resource.RLIMIT_AS, (limit, limit))
    # One scatter matrix of this width takes 3.2 GB.
    wide = lab.stack.data / "wide.npy"
    np.save(wide, np.random.default_rng(0).standard_normal((360, 20_000), dtype=np.float32))

    job_id = lab.stack.submit(lab.request | {"model": str(wide), "layers": "last", "estimator": "map"})
    status = lab.stack.wait(job_id, state="failed")
    assert "ran out of memory" in status["error"]
    assert status["attempts"] == 1
    lab.assert_one_result(lab.stack.submit(lab.request))
    with closing(Backend(lab.stack.config)) as backend:
        assert (backend.jobs.queue_length(), backend.outbox.backlog()) == (0, (0, None))
