"""The service under load: what a job costs on top of its work, status latency, and workers killed at random.

    python -m benchmarks.service_load [--jobs 500]

Needs redis-server and PostgreSQL, which it starts on loopback.
"""

import argparse
import random
import statistics
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import requests
from sqlalchemy import func, insert, select

from benchmarks.harness import Row, print_rows
from probing.schema.probe_request import ProbeSettings
from service.client import Client
from tasks.job import State
from tasks.queue.backend import Backend
from tasks.table.schema import jobs as job_table
from tasks.tracking.mlflow_store import experiment_id, prepare_store
from tests.support.planted import run_into
from tests.support.servers import Postgres, Redis, wait_for
from tests.support.stack import TELLING_DIMENSION, Stack, tiny_request

JOBS = 500
CLIENTS = 20
JOBS_PER_KILL = 25
TIMED_JOBS = 15
TIMED_REQUESTS = 300


def measure(jobs: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name, Postgres(name) as postgres, Redis(name) as redis:
        folder = Path(name)
        servers = {"DIMPROBE_BROKER_URL": redis.url, "DIMPROBE_DATABASE_URL": postgres.new_database()}
        with Stack(folder / "load", **servers) as stack:
            stack.add_worker()
            stack.api.start()
            request = tiny_request(stack.data)
            yield _overhead(stack, request)
            yield _survival(stack, request, jobs)
        yield from _latency(folder / "sqlite", "SQLite", lambda: "")
        yield from _latency(folder / "postgres", "PostgreSQL", postgres.new_database)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _overhead(stack: Stack, request: dict[str, Any]) -> Row:
    """From the request to the status that says so, less the same probe as a plain call. They take turns."""
    plain, served, logged = [], [], []
    for _ in range(1 + TIMED_JOBS):
        plain.append(_seconds(lambda: run_into(stack.folder / "plain", ProbeSettings(**request))))
        start = time.perf_counter()
        job_id = stack.submit(request)
        stack.wait(job_id, state="succeeded")
        served.append(time.perf_counter() - start)
        logged.append(_seconds(lambda job_id=job_id: stack.wait(job_id, tracking="logged")))
    work, whole, logging = (statistics.median(times[1:]) for times in (plain, served, logged))
    measured = f"{whole - work:.2f} s ({whole:.2f} s against {work:.2f} s); in MLflow {logging:.2f} s later"
    return Row("Overhead per job, warm worker", "under 1 s", measured, whole - work < 1)


def _survival(stack: Stack, request: dict[str, Any], count: int) -> Row:
    stack.add_worker(own_home=True)
    rng = random.Random(0)

    def submit(seeds: range) -> list[tuple[str, int]]:
        client = Client(stack.url, quiet=True)
        return [(client.submit(**request, seed=seed, upload=False).id, seed) for seed in seeds]

    with closing(Backend(stack.config)) as backend, ThreadPoolExecutor(CLIENTS) as clients:

        def stored(*conditions: Any) -> int:
            with backend.engine.connect() as connection:
                return connection.scalar(select(func.count()).select_from(job_table).where(*conditions))

        earlier, start = stored(), time.perf_counter()
        batches = clients.map(submit, (range(first, count, CLIENTS) for first in range(CLIENTS)))
        kills = sorted(rng.sample(range(count), count // JOBS_PER_KILL))
        for moment in [*kills, count]:
            wait_for(
                lambda moment=moment: stored(job_table.c.finished_at.is_not(None)) >= earlier + moment,
                f"{moment} jobs to end",
                timeout=1800,
            )
            if moment < count:
                time.sleep(rng.random())
                (worker := rng.choice(stack.workers)).kill()
                worker.launch()
        seconds = time.perf_counter() - start
        seeds = dict(pair for batch in batches for pair in batch)
        wait_for(lambda: backend.outbox.backlog()[0] == 0, "MLflow to catch up", timeout=1800)
        lost = count - sum(_is_whole(stack, job_id, seed) for job_id, seed in seeds.items())
        doubled = stored() - earlier - count
        again = stored(job_table.c.attempts > 1)

    mlflow = prepare_store(stack.config)
    runs = mlflow.search_runs([experiment_id(mlflow, stack.config)], max_results=10 * count + 1000)
    # Each job has one parent run and one child.
    finished = Counter(run.data.tags["dimprobe.job"] for run in runs if run.info.status == "FINISHED")
    lost += sum(finished[job_id] < 2 for job_id in seeds)
    doubled += sum(finished[job_id] > 2 for job_id in seeds)
    running = sum(run.info.status == "RUNNING" for run in runs)
    return Row(
        f"{count} jobs from {CLIENTS} clients to 2 workers, {len(kills)} kills",
        "none lost or doubled",
        f"{lost} lost, {doubled} doubled, {running} runs left RUNNING; {again} ran again; {seconds:.0f} s",
        lost == doubled == running == 0,
    )


def _is_whole(stack: Stack, job_id: str, seed: int) -> bool:
    if stack.status(job_id)["state"] != "succeeded":
        return False
    outcome = stack.call("GET", f"/probes/{job_id}/results").json()
    (result,) = outcome["results"]
    saved = stack.call("GET", f"/probes/{job_id}/artifacts/{result['folder']}/result.json").json()
    return (outcome["settings"]["seed"], result["dimensions"][0], saved) == (seed, TELLING_DIMENSION, result)


def _latency(folder: Path, database: str, new_database: Callable[[], str]) -> list[Row]:
    """Two services, asked in turn, so that whatever else the machine does falls on both."""
    rng = random.Random(0)
    routes: dict[str, Callable[[list[str]], str]] = {
        "Status": lambda job_ids: f"/probes/{rng.choice(job_ids)}",
        "A filtered page": lambda job_ids: (
            f"/probes?state=succeeded&limit=20&cursor={rng.choice(job_ids[50:])}"
        ),
    }
    with ExitStack() as running, requests.Session() as session:
        services = []
        for count in (100, 100_000):
            stack = running.enter_context(Stack(folder / str(count), DIMPROBE_DATABASE_URL=new_database()))
            services.append((stack, _fill(stack, count)))
            stack.api.start()
        rows = []
        for name, route in routes.items():
            times: tuple[list[float], ...] = ([], [])
            for _ in range(TIMED_REQUESTS):
                for (stack, job_ids), taken in zip(services, times, strict=True):
                    url = f"{stack.url}/api/v1{route(job_ids)}"
                    taken.append(_seconds(lambda url=url: session.get(url, timeout=60).raise_for_status()))
            few, many = (1000 * statistics.median(taken) for taken in times)
            measured = f"{many / few:.2f}× ({many:.1f} ms against {few:.1f} ms)"
            rows.append(
                Row(
                    f"{name} with 100,000 jobs against 100, {database}", "within 2×", measured, many < 2 * few
                )
            )
        return rows


def _fill(stack: Stack, count: int) -> list[str]:
    """Rows like those of finished jobs, written straight into the table."""
    settings = ProbeSettings(treebank="sample")
    finished = insert(job_table).values(
        kind="probe",
        state=State.SUCCEEDED,
        settings=settings.model_dump(mode="json"),
        treebank=settings.treebank,
        model=settings.model,
        device="auto",
        time_limit=60,
        ready=False,
        logged=True,
        **dict.fromkeys(["created_at", "started_at", "finished_at"], time.time()),
    )
    job_ids = [uuid.uuid4().hex for _ in range(count)]
    with closing(Backend(stack.config)) as backend, backend.engine.begin() as connection:
        connection.execute(finished, [{"id": job_id} for job_id in job_ids])
    return job_ids


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=JOBS)
    print_rows(measure(parser.parse_args().jobs))
