"""`kill -9` of everything that `dimprobe serve` started, on SQLite alone."""

from contextlib import suppress

import psutil

from tasks.network import answers
from tasks.tracking.runs import prepare_store
from tests.support.jobs import runs_of, statuses
from tests.support.servers import Process, free_port, wait_for
from tests.support.stack import DIMPROBE, TELLING_DIMENSION, Stack, helper_of, tiny_request


def kill_all(serve):
    for process in [psutil.Process(serve.pid), *psutil.Process(serve.pid).children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    serve.kill()


def test_accepted_jobs_outlast_a_kill_of_the_whole_service(tmp_path):
    stack = Stack(tmp_path)
    ports = ["--port", stack.url.rpartition(":")[2], "--mlflow-port", free_port()]
    serve = Process([*DIMPROBE, "serve", *ports], tmp_path / "serve.log", stack.environment)
    request = tiny_request(stack.data)
    try:
        helper_of(serve.start().pid, "tasks.worker.job_process").suspend()
        wait_for(lambda: answers(f"{stack.url}/healthz"), serve.output)
        running, queued = stack.submit(request), stack.submit(request)
        stack.wait(running, state="running")
        kill_all(serve)

        serve.start()
        wait_for(lambda: answers(f"{stack.url}/healthz"), serve.output)
        for job_id, runs in ((running, {"KILLED": 1, "FINISHED": 1}), (queued, {"FINISHED": 1})):
            assert stack.wait(job_id, state="succeeded", tracking="logged")["attempts"] == len(runs)
            (result,) = stack.call("GET", f"/probes/{job_id}/results").json()["results"]
            parents, (child,) = runs_of(prepare_store(stack.config), job_id)
            assert (statuses(parents), child.info.status) == (runs, "FINISHED")
            assert (result["dimensions"][0], result["run_id"]) == (TELLING_DIMENSION, child.info.run_id)
    finally:
        if serve.is_running:
            kill_all(serve)
