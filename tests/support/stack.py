"""The API and workers as real processes, and requests small enough to run by the hundred."""

import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil
import requests

from tasks.config import Config
from tasks.network import answers
from tests.support.jobs import read_from
from tests.support.servers import Process, free_port, wait_for

DIMPROBE = [sys.executable, "-m", "service.cli"]
QUICK_RECOVERY = {"DIMPROBE_LEASE_SECONDS": "5", "DIMPROBE_SWEEP_SECONDS": "0.3"}
TELLING_DIMENSION = 5


def tiny_request(folder, name="tiny", seed=0):
    """Write a treebank of 360 words, with vectors whose dimension 5 tells Number, and ask to probe it."""
    rng = np.random.default_rng(seed)
    treebank = Path(folder, name)
    treebank.mkdir(parents=True)
    plural = rng.random((3, 20, 6)) < 0.5
    for split, sentences in zip(("train", "dev", "test"), plural, strict=True):
        lines = []
        for sentence in sentences:
            for position, is_plural in enumerate(sentence, 1):
                form, number = f"w{rng.integers(1000)}", "Plur" if is_plural else "Sing"
                lines.append(f"{position}\t{form}\t{form}\tNOUN\t_\tNumber={number}\t_\t_\t_\t_")
            lines.append("")
        (treebank / f"en-ud-{split}.conllu").write_text("\n".join(lines) + "\n")
    vectors = rng.standard_normal((plural.size, 8)).astype(np.float32)
    vectors[:, TELLING_DIMENSION] += 4 * plural.ravel()
    np.save(f"{treebank}.npy", vectors)
    small = {"k": 3, "min_types": 5, "bootstrap": 0, "estimator": "blend"}
    return {"dataset": str(treebank), "model": f"{treebank}.npy", **small}


def tiny_study(folder, names):
    """A study of one tiny treebank for each name."""
    probes = [tiny_request(folder, name, seed) for seed, name in enumerate(names)]
    return {
        **{field: value for field, value in probes[0].items() if field not in ("dataset", "model")},
        "datasets": [probe["dataset"] for probe in probes],
        "models": [{"model": f"{folder}/{{dataset}}.npy", "name": "planted"}],
    }


def helper_of(pid, module):
    """The live descendant of a process whose command names `module`, once there is one."""

    def find():
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                if module in child.cmdline():
                    return child
        return None

    return wait_for(find, f"a process for {module}")


class Api(Process):
    def __init__(self, log, environment):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        super().__init__([*DIMPROBE, "api", "--port", port], log, environment)

    def is_ready(self):
        return answers(f"{self.url}/healthz")


class Worker(Process):
    def __init__(self, log, environment):
        super().__init__([*DIMPROBE, "worker", "--queue", "cpu"], log, environment)

    def runner(self):
        """The process in which its jobs run. Suspended, it is a job inside one endless call."""
        return helper_of(self.pid, "tasks.worker.job_process")

    def ran(self, status):
        return status["worker"] is not None and f":{self.pid}:" in status["worker"]


class Stack(ExitStack):
    """An API, and the workers that are added to it. Requests may name paths under `folder / "data"`."""

    def __init__(self, folder, **environment):
        super().__init__()
        self.folder = Path(folder)
        self.data = self.folder / "data"
        self.data.mkdir(parents=True, exist_ok=True)
        places = {"DIMPROBE_HOME": str(self.folder / "home"), "DIMPROBE_DATA_DIRS": str(self.data)}
        self.environment = {**places, **QUICK_RECOVERY, **environment}
        self.config = read_from(Config, {**os.environ, **self.environment})
        self.environment["DIMPROBE_DATABASE_URL"] = self.config.database_url
        self.api = Api(self.folder / "api.log", self.environment)
        self.url = self.api.url
        self.workers = []
        self.callback(self.api.kill)

    def add_worker(self, *, own_home=False):
        """With a home of its own, it gets and sends files through the API."""
        name = f"worker-{len(self.workers)}"
        apart = {"DIMPROBE_HOME": self.folder / name, "DIMPROBE_URL": self.url} if own_home else {}
        worker = Worker(self.folder / f"{name}.log", {**self.environment, **apart})
        self.workers.append(worker)
        self.callback(worker.kill)
        return worker.launch()

    def call(self, method, route, **options):
        headers = {"Authorization": f"Bearer {self.config.token}"} if self.config.token else {}
        response = requests.request(
            method, f"{self.url}/api/v1{route}", headers=headers, timeout=60, **options
        )
        assert response.ok, response.text
        return response

    def submit(self, request, route="/probes", **params):
        return self.call("POST", route, json=request, params=params).json()["id"]

    def upload(self, path):
        paths = sorted(Path(path).iterdir()) if Path(path).is_dir() else [Path(path)]
        files = [("files", (each.name, each.read_bytes())) for each in paths]
        return self.call("POST", "/datasets", files=files, params={"name": Path(path).name}).json()["id"]

    def status(self, job_id):
        return self.call("GET", f"/jobs/{job_id}").json()

    def wait(self, job_id, **expected):
        """The job's status, once it has these values."""

        def reached():
            status = self.status(job_id)
            if expected.items() <= status.items():
                return status
            assert status["tracking"] != "logged", f"expected {expected}, but the job ended as {status}"
            return None

        return wait_for(reached, lambda: f"{expected}; the job is {self.status(job_id)}")
