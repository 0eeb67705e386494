"""The compose file, without Docker: its commands and environment are run as local processes."""

import json
import os
import re
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg
import pytest
import requests
from mlflow import MlflowClient
from mlflow.entities import ViewType

from probing.io.disk import Environment
from service.api.routing import Limits
from service.cli import main
from service.client import Client, ServiceError
from tasks.config import Config
from tasks.network import answers
from tests.support.jobs import logged_result
from tests.support.requirements import program
from tests.support.served import assert_behind_login, curve_in_mlflow
from tests.support.servers import Postgres, Process, free_port, wait_for
from tests.support.stack import TELLING_DIMENSION, tiny_request

PROJECT = Path(__file__).parents[2]
DOCKERFILE = (PROJECT / "Dockerfile").read_text()
LAST_STAGE = DOCKERFILE.rpartition("\nFROM ")[2]
MANUAL = (PROJECT / "docs/operations.md").read_text()
SECRETS = {
    name: secrets.token_hex(16)
    for name in ("DIMPROBE_TOKEN", "POSTGRES_PASSWORD", "REDIS_PASSWORD", "DIMPROBE_MLFLOW_PASSWORD")
}
PASSWORD = SECRETS["DIMPROBE_MLFLOW_PASSWORD"]


def compose_config(environment):
    command = [
        program("docker-compose"),
        "--env-file",
        os.devnull,
        "--profile",
        "gpu",
        "config",
        "--format=json",
    ]
    return subprocess.run(command, cwd=PROJECT, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def compose():
    done = compose_config(SECRETS)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


class Container(Process):
    """One service. Its host names and ports become loopback ones, and its /data a folder of its own."""

    def __init__(self, name, service, folder, ports):
        self.ports, self.data = ports, folder / name
        self.data.mkdir(parents=True)
        environment = {variable: self.localise(value) for variable, value in service["environment"].items()}
        environment |= {
            "DIMPROBE_HOME": self.data,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        if hosts := service["environment"].get("MLFLOW_SERVER_ALLOWED_HOSTS"):
            environment["MLFLOW_SERVER_ALLOWED_HOSTS"] = hosts
        self.health_check = list(map(self.localise, service.get("healthcheck", {}).get("test", [])[1:]))
        command = list(map(self.localise, service["command"]))
        loopback_only = ["--bind", "127.0.0.1"] if name == "redis" else []
        super().__init__(command + loopback_only, folder / f"{name}.log", environment, cwd=self.data)

    def localise(self, text):
        text = re.sub(r"\b(postgres|redis|mlflow|api)(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(
            r"^\d+$|(?<=127\.0\.0\.1:)\d+", lambda port: str(self.ports.get(port[0], port[0])), text
        )
        return re.sub(r"^/data\b", str(self.data), text)

    def is_healthy(self):
        environment = os.environ | {name: str(value) for name, value in self.environment.items()}
        return subprocess.run(self.health_check, env=environment, capture_output=True).returncode == 0


# Runs what `exec` and `run` are given on this machine, with /data as the service's folder. The rest is the test's part.
DOCKER = """
docker() {
    case $2 in
        exec) shift 4; "$@" ;;
        run) folder=$VOLUMES/$6; shift 6; "${@/#\\/data/$folder}" ;;
    esac
}
"""


def follow_the_manual(task, postgres, volumes, folder):
    script = re.search(rf"^set -e  # {task}\n.*?(?=^```)", MANUAL, re.MULTILINE | re.DOTALL)[0]
    server = {"PGHOST": "127.0.0.1", "PGPORT": str(postgres.port), "VOLUMES": str(volumes)}
    path = f"{Path(postgres.command[0]).parent}:{os.environ['PATH']}"
    subprocess.run(["bash", "-c", DOCKER + script], env=server | {"PATH": path}, cwd=folder, check=True)


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(secret):
    done = compose_config({**SECRETS, secret: ""})
    assert done.returncode != 0
    assert f"put a random {secret} in .env" in done.stderr


def test_the_manual_makes_every_secret_and_the_api_logs_in_to_mlflow(compose):
    assert re.search(r"for name in (.*?);", MANUAL)[1].split() == list(SECRETS)
    assert compose["services"]["api"]["environment"]["MLFLOW_TRACKING_PASSWORD"] == PASSWORD


def test_a_proxys_name_can_be_added_to_mlflows_hosts(compose):
    behind_proxy = json.loads(compose_config(SECRETS | {"MLFLOW_HOST": "runs.lab.example"}).stdout)
    usual, widened = (
        each["services"]["mlflow"]["environment"]["MLFLOW_SERVER_ALLOWED_HOSTS"]
        for each in (compose, behind_proxy)
    )
    assert widened == f"{usual},runs.lab.example"


def test_another_build_of_torch_can_be_named():
    index = "https://wheels.example/cu126"
    services = json.loads(compose_config(SECRETS | {"TORCH_INDEX_CUDA": index}).stdout)["services"]
    assert services["worker-gpu"]["build"]["args"].get("TORCH_INDEX") == index


def test_the_last_stage_declares_the_arguments_that_it_uses():
    """Without BuildKit, an argument reaches only the stage that declares it."""
    assert "ARG TORCH_INDEX" in LAST_STAGE.partition("${TORCH_INDEX")[0]


def test_torchs_own_dependencies_are_installed_before_the_source_is_copied():
    installs = re.findall(r"pip install (.*) torch\b", LAST_STAGE.partition("COPY pyproject.toml")[0])
    assert any("--no-deps" not in options for options in installs)


def test_the_manual_moves_volumes_as_the_user_that_owns_them(compose):
    """`docker cp` would give the files to root."""
    assert not re.search(r"docker (compose )?cp |--user ", MANUAL)
    assert "run --rm --no-deps -T $service tar --extract" in MANUAL
    assert [name for name, service in compose["services"].items() if "user" in service] == []


def test_no_port_is_open_to_other_machines(compose):
    ports = [port for service in compose["services"].values() for port in service.get("ports", [])]
    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}


def test_every_variable_that_is_set_is_one_that_is_read(compose):
    read = {
        f"DIMPROBE_{name.upper()}" for model in (Config, Limits, Environment) for name in model.model_fields
    }
    given = {name for service in compose["services"].values() for name in service["environment"]}
    assert {name for name in given if name.startswith("DIMPROBE_")} - read == set()


def test_volumes_lie_where_the_image_keeps_its_state(compose):
    image = dict(re.findall(r"(DIMPROBE_\w+)=(\S+)", DOCKERFILE))
    for name, folder in {"api": "HOME", "worker": "CACHE", "worker-gpu": "CACHE"}.items():
        targets = [volume["target"] for volume in compose["services"][name]["volumes"]]
        assert image[f"DIMPROBE_{folder}"] in targets


def test_the_gpu_worker_which_cannot_run_here_differs_only_by_its_queue(compose):
    on_cpu, on_gpu = (compose["services"][name] for name in ("worker", "worker-gpu"))
    assert on_gpu["environment"] == on_cpu["environment"]
    _, command, *arguments = on_gpu["command"]
    assert main.get_command(None, command).make_context(command, arguments).params["queues"] == ("gpu",)


def test_the_image_can_see_what_it_copies():
    copied = {
        name for line in re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.MULTILINE) for name in line.split()
    }
    assert copied == set(re.findall(r"^!(.*)$", (PROJECT / ".dockerignore").read_text(), re.MULTILINE))
    assert [name for name in copied if not (PROJECT / name).exists()] == []


@contextmanager
def first_start_of_postgres(compose, folder):
    with Postgres(folder) as postgres:
        postgres.new_database(compose["services"]["postgres"]["environment"]["POSTGRES_USER"])
        with psycopg.connect(postgres.url(), autocommit=True) as connection:
            connection.execute(compose["configs"]["mlflow-database"]["content"])
        yield postgres


def test_the_files_commands_make_a_service_that_works_and_can_be_restored(compose, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "dimprobe")
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
    with ExitStack() as running:
        postgres = running.enter_context(first_start_of_postgres(compose, tmp_path))
        ports = {"5432": postgres.port, **{port: free_port() for port in ("6379", "5000", "8000")}}
        api_url, mlflow_url = (f"http://127.0.0.1:{ports[port]}" for port in ("8000", "5000"))
        redis, migrate, mlflow, api, worker = (
            Container(name, compose["services"][name], tmp_path, ports)
            for name in ("redis", "migrate", "mlflow", "api", "worker")
        )

        assert migrate.launch().popen.wait(120) == 0, migrate.output()
        assert [each.is_healthy() for each in (redis, api, worker)] == [False] * 3
        for each in (redis, mlflow, api, worker):
            running.enter_context(each)
        wait_for(
            lambda: answers(f"{api_url}/readyz"), lambda: api.output() + worker.output() + mlflow.output()
        )
        assert [each.is_healthy() for each in (redis, mlflow, api, worker)] == [True] * 4
        for host, status in (("mlflow:5000", 200), ("site.example", 403)):
            route = f"{mlflow_url}/api/2.0/mlflow/experiments/get?experiment_id=0"
            login = ("dimprobe", PASSWORD)
            assert requests.get(route, headers={"Host": host}, auth=login, timeout=60).status_code == status
        assert_behind_login(mlflow_url, PASSWORD)

        request = tiny_request(tmp_path / "laptop")
        with pytest.raises(ServiceError, match="DIMPROBE_TOKEN"):
            Client(api_url).submit(**request)
        job = Client(api_url, SECRETS["DIMPROBE_TOKEN"], quiet=True).submit(**request)
        [result] = job.wait().results
        assert result.dimensions[0] == TELLING_DIMENSION
        assert job.last_status.mlflow_url.startswith("http://127.0.0.1:5001/#/experiments/")
        assert curve_in_mlflow(mlflow_url, result.run_id, "nmi") == result.curves.nmi
        assert "curves.png" in [file.path for file in MlflowClient(mlflow_url).list_artifacts(result.run_id)]
        homes = {each.data.name for each in (api, mlflow, worker) if any(each.data.rglob("curves.png"))}
        assert homes == {"api", "mlflow"}

        for each in (api, worker):
            assert each.stop() == 0
            lines = [json.loads(line) for line in each.output().splitlines() if line.startswith("{")]
            assert any(line.get("job_id") == job.id for line in lines)
            assert not any(secret in each.output() for secret in (*SECRETS.values(), PASSWORD))

        mlflow.stop()
        follow_the_manual("back up", postgres, tmp_path, tmp_path)

    with first_start_of_postgres(compose, tmp_path / "new") as postgres:
        migrate, mlflow, api = (
            Container(name, compose["services"][name], tmp_path / "new", ports | {"5432": postgres.port})
            for name in ("migrate", "mlflow", "api")
        )
        # After a first start the backup meets tables in both databases, and MLflow's default experiment.
        assert migrate.launch().popen.wait(120) == 0
        assert MlflowClient(mlflow.environment["MLFLOW_BACKEND_STORE_URI"]).search_experiments()
        follow_the_manual("restore", postgres, tmp_path / "new", tmp_path)
        with mlflow, api:
            wait_for(lambda: answers(f"{mlflow_url}/health") and answers(f"{api_url}/healthz"), api.output)
            assert job.results().results == [result]
            stored = json.loads(job.artifact(f"{result.folder}/result.json"))
            assert logged_result(MlflowClient(mlflow_url), result.run_id, tmp_path / "got") == stored
            assert curve_in_mlflow(mlflow_url, result.run_id, "nmi") == result.curves.nmi

            Client(api_url, SECRETS["DIMPROBE_TOKEN"]).delete(job)
            runs = MlflowClient(mlflow_url)
            wait_for(lambda: not runs.search_runs([job.last_status.experiment_id]), api.output)
            assert [*api.data.rglob("curves.png"), *mlflow.data.rglob("curves.png")] == []
            collect = re.search(r"sh -c '(mlflow gc .*)'", MANUAL)[1]
            environment = {name: str(value) for name, value in mlflow.environment.items()}
            subprocess.run(["sh", "-c", mlflow.localise(collect)], env=environment, check=True)
            assert runs.search_runs([job.last_status.experiment_id], run_view_type=ViewType.ALL) == []
