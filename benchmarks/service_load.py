"""The service under load: what a job costs on top of its work, status latency, and its parts killed.

    python -m benchmarks.service_load [--jobs 2000] [--only overhead|stages|survival|latency]

Needs redis-server and PostgreSQL, which it starts on loopback.
"""

import argparse
import os
import random
import statistics
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import psutil
import requests
from sqlalchemy import insert

from benchmarks.harness import Row, print_rows
from probing.outcomes.patch import PatchOutcome
from probing.outcomes.probe import ProbeOutcome
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Result
from service.client import Client, RemoteJob
from service.terminal import remark
from tasks.job import State
from tasks.kinds import probe_results
from tasks.queue.backend import Backend
from tasks.table.database import jobs as job_table
from tasks.tracking.runs import experiment_id, prepare_store, search
from tests.support.circuit import USED, agreement_pairs, save_circuit
from tests.support.planted import run_into
from tests.support.secrets import BEARER, SECRETS
from tests.support.servers import MlflowServer, Postgres, Process, Redis, wait_for
from tests.support.stack import TELLING_DIMENSION, Stack, helper_of, tiny_request

JOBS = 2000
SECTIONS = ("overhead", "stages", "survival", "latency")
STAGES = ("queued", "running", "ending", "logging")
OUTAGE_SECONDS = 2
CLIENTS = 20
JOBS_PER_KILL = 25
TIMED_JOBS = 15
TIMED_REQUESTS = 300


@dataclass(frozen=True)
class Work:
    """One sort of job in the load."""

    share: int
    """How many of each round of jobs are of this sort."""
    submit: Callable[..., RemoteJob[Any]]
    """Called with a client, and the options that all jobs get."""
    is_right: Callable[[Any], bool]
    """Whether an outcome holds the answer that was planted."""


def _mixture(stack: Stack, request: dict[str, Any]) -> dict[str, Work]:
    """A third of the jobs fit probes. The rest use one, or patch."""
    client, circuit = Client(stack.url, quiet=True), save_circuit(stack.data / "circuit")
    pairs, texts = stack.data / "pairs.csv", stack.data / "texts.csv"
    agreement_pairs().to_csv(pairs, index=False)
    agreement_pairs()[["prefix", "answer"]].set_axis(["text", "label"], axis=1).to_csv(texts, index=False)
    neurons = {"model": circuit, "site": "mlp", "k": 3}
    joint = {**neurons, "dataset": texts, "layers": "all", "joint": True, "pooling": "last", "min_types": 2}
    steering = {"toward": "see", "strengths": [2], "max_new_tokens": 2}
    probe, neuron_probe = client.submit(**request, upload=False), client.submit(**joint, upload=False)
    probe.wait()
    names = neuron_probe.wait().results[0].dimension_names

    def job(
        method: Callable[..., RemoteJob[Any]], *arguments: Any, **fields: Any
    ) -> Callable[..., RemoteJob[Any]]:
        return lambda client, **options: method(client, *arguments, **fields, **options)

    return {
        "probe": Work(3, job(Client.submit, **request), _finds_the_telling_dimension),
        "joint probe": Work(
            1, job(Client.submit, **joint), lambda got: got.results[0].curves.accuracy[-1] == 1
        ),
        "patching": Work(1, job(Client.patch, pairs, layers=[2], **neurons), _finds_the_used_neurons),
        "cards": Work(
            1,
            job(Client.cards, neuron_probe),
            lambda got: [card.name for card in got.results[0].cards] == names,
        ),
        "steering": Work(
            1,
            job(Client.steer, neuron_probe, pairs, text_column="prefix", **steering),
            lambda got: {len(point.generations) for point in got.results} == {len(agreement_pairs())},
        ),
        "prediction": Work(
            5,
            job(Client.apply, probe, request["dataset"], model=request["model"]),
            lambda got: len(got.predictions) == 360,
        ),
    }


def _finds_the_telling_dimension(outcome: ProbeOutcome) -> bool:
    return [result.dimensions[0] for result in outcome.results] == [TELLING_DIMENSION]


def _finds_the_used_neurons(outcome: PatchOutcome) -> bool:
    return any(sorted(ranking.dimensions) == USED for ranking in outcome.results[0].rankings.values())


def measure(jobs: int, sections: Collection[str]) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name, Postgres(name) as postgres, Redis(name) as redis:
        folder = Path(name)
        if {"overhead", "stages", "survival"} & {*sections}:
            mlflow = MlflowServer(folder)
            servers = {
                "DIMPROBE_BROKER_URL": redis.url,
                "DIMPROBE_DATABASE_URL": postgres.new_database(),
                "MLFLOW_TRACKING_URI": mlflow.url,
            }
            with Stack(folder / "load", **servers) as stack:
                stack.callback(mlflow.launch().kill)
                parts = {"worker": stack.add_worker(), "API": stack.api.start(), "MLflow": mlflow.start()}
                parts |= {"Redis": redis, "PostgreSQL": postgres}
                request = tiny_request(stack.data)
                if "overhead" in sections:
                    yield _overhead(stack, request)
                if "stages" in sections:
                    yield _stages(stack, request, parts)
                if "survival" in sections:
                    yield _survival(stack, request, parts, jobs)
        if "latency" in sections:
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


def _kill(part: Process) -> None:
    """`kill -9`, of PostgreSQL's children too, which leave its process group."""
    children = psutil.Process(part.pid).children(recursive=True)
    part.kill()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()


def _stages(stack: Stack, request: dict[str, Any], parts: dict[str, Process]) -> Row:
    """Each part is killed at each stage of a job. It alone is started again, as a service manager would."""
    worker, client, jobs = stack.workers[0], Client(stack.url, retry_for=600, quiet=True), []
    for stage, (name, part) in product(STAGES, parts.items()):
        # Suspending the process whose turn it is holds the job at that stage.
        owner, module = {
            "queued": (None, ""),
            "logging": (stack.api, "tasks.queue.tracker"),
        }.get(stage, (worker, "tasks.worker.job_process"))
        held = helper_of(owner.pid, module) if owner else psutil.Process(worker.pid)
        held.suspend()
        jobs.append(client.submit(**request, upload=False, tags={"section": "stages"}))
        stack.wait(jobs[-1].id, state={"ending": "running", "logging": "succeeded"}.get(stage, stage))
        if stage == "logging":
            held.resume()
            time.sleep(0.3)
        _kill(part)
        with suppress(psutil.NoSuchProcess):
            if stage == "ending":
                held.resume()
        time.sleep(OUTAGE_SECONDS)
        part.start()
        with suppress(psutil.NoSuchProcess):
            held.resume()
        wait_for(lambda: jobs[-1].status().tracking == "logged", f"a job that lost {name} while {stage}")
        remark(f"{name} killed while {stage}: {jobs[-1].last_status.state}")
    work = f"{len(parts)} parts, each killed at {len(STAGES)} stages of a job"
    return _audit(stack, work, "stages", dict.fromkeys(jobs, _finds_the_telling_dimension))


def _survival(stack: Stack, request: dict[str, Any], parts: dict[str, Process], count: int) -> Row:
    """Each client keeps one job of the mixture in the queue, while parts are killed at random."""
    parts = parts | {"far worker": stack.add_worker(own_home=True)}
    rng, jobs, ended, mixture = random.Random(0), {}, [], _mixture(stack, request)
    sorts = list(islice(cycle(name for name, work in mixture.items() for _ in range(work.share)), count))
    rng.shuffle(sorts)

    def submit(numbers: range) -> None:
        client = Client(stack.url, retry_for=600, quiet=True)
        next(client.jobs())  # A client is patient only with a server that has answered it.
        ready.wait()
        for number in numbers:
            sort = mixture[sorts[number]]
            job = sort.submit(client, upload=False, tags={"section": "survival"})
            jobs[job] = sort.is_right
            give_up = time.monotonic() + 600
            while not job.status().state.is_final and time.monotonic() < give_up:
                time.sleep(2)
            ended.append(job)

    moments, ready = sorted(rng.sample(range(count), count // JOBS_PER_KILL)), threading.Barrier(CLIENTS + 1)
    victims = [name for _ in moments for name in rng.sample(list(parts), len(parts))][: len(moments)]
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        batches = clients.map(submit, (range(each, count, CLIENTS) for each in range(CLIENTS)))
        ready.wait()
        for moment, victim in zip(moments, victims, strict=True):
            wait_for(lambda moment=moment: len(ended) >= moment, f"{moment} jobs to end", timeout=900)
            time.sleep(rng.random())
            _kill(parts[victim])
            time.sleep(2 * OUTAGE_SECONDS * rng.random())
            parts[victim].start()
            remark(f"{victim} killed after {moment} jobs")
        list(batches)
    killed = ", ".join(f"{name} {times}" for name, times in sorted(Counter(victims).items()))
    mixed = ", ".join(f"{name} {times}" for name, times in Counter(sorts).items())
    work = (
        f"{count:,} jobs ({mixed}) from {CLIENTS} clients to 2 workers in {time.perf_counter() - start:.0f} s"
    )
    return _audit(stack, f"{work}; kills: {killed}", "survival", jobs)


def _audit(stack: Stack, work: str, section: str, jobs: dict[RemoteJob[Any], Callable[[Any], bool]]) -> Row:
    """Each job must be in the table once, whole, and have one finished run, and one more for each result."""
    with closing(Backend(stack.config)) as backend:
        wait_for(lambda: backend.outbox.backlog()[0] == 0, "MLflow to catch up", timeout=1800)
        rows = backend.jobs.page(tags={"section": section}, limit=2 * len(jobs)).jobs
    mlflow = prepare_store(stack.config)
    runs = search(mlflow, [experiment_id(mlflow, stack.config)], "section", section)
    finished = Counter(run.data.tags["dimprobe.job"] for run in runs if run.info.status == "FINISHED")
    surplus = {job.id: finished[job.id] - 1 - len(job.result_runs) for job in rows}
    stuck = sum(not job.state.is_final for job in rows) + sum(run.info.status == "RUNNING" for run in runs)
    lost = sum(surplus.get(job.id, -1) < 0 or not _is_whole(job, is_right) for job, is_right in jobs.items())
    doubled = len(rows) - len(jobs) + sum(extra > 0 for extra in surplus.values())
    again = sum(job.attempts > 1 for job in rows)
    measured = f"{lost} lost, {doubled} doubled, {stuck} stuck; {again} ran again"
    return Row(work, "none lost, doubled or stuck", measured, lost == doubled == stuck == 0)


def _is_whole(job: RemoteJob[Any], is_right: Callable[[Any], bool]) -> bool:
    """Whether the job found the planted answer, and its files say what its outcome does."""
    if job.status().state != State.SUCCEEDED or not all(map(job.artifact, job.artifacts())):
        return False
    outcome = job.results()
    results = probe_results(outcome)
    saved = [Result.model_validate_json(job.artifact(f"{result.folder}/result.json")) for result in results]
    return is_right(outcome) and saved == results and all(result.run_id for result in results)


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
        session.headers.update(BEARER)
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
    settings = ProbeSettings(dataset="sample")
    finished = insert(job_table).values(
        kind="probe",
        state=State.SUCCEEDED,
        settings=settings.model_dump(mode="json"),
        dataset=settings.dataset,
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
    parser.add_argument("--only", choices=SECTIONS, action="append")
    arguments = parser.parse_args()
    os.environ.update(SECRETS)
    print_rows(measure(arguments.jobs, arguments.only or SECTIONS))
