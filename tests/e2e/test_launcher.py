"""`dimprobe serve` starts and stops as one thing, and `dimprobe demo` runs from a wheel."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tasks.network import answers
from tests.support.models import MINILM, PYTHIA
from tests.support.secrets import PASSWORD
from tests.support.served import Serve, assert_behind_login
from tests.support.servers import wait_for

PROJECT = Path(__file__).parents[2]


def descendants(serve):
    found = psutil.Process(serve.pid).children(recursive=True)
    assert len(found) >= 6
    return found


def alive(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


def workers_of(serve):
    def is_worker(process):
        with suppress(psutil.Error):
            return process.cmdline()[3:] == ["service.cli", "worker"]

    return list(filter(is_worker, descendants(serve)))


def test_serve_revives_its_children_and_never_leaves_them_behind(tmp_path):
    with Serve(tmp_path) as first:
        assert [line.split()[0] for line in first.output().splitlines()] == [
            "State",
            "Log",
            "API",
            "MLflow",
            "Ready.",
        ]
        listening = [
            connection.laddr.ip
            for process in descendants(first)
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert set(listening) == {"127.0.0.1"}

        [worker] = workers_of(first)
        worker.kill()
        wait_for(lambda: set(workers_of(first)) - {worker}, "another worker")

        orphans = descendants(first)
        os.kill(first.pid, signal.SIGKILL)
        with Serve(tmp_path, first.ports) as second:
            wait_for(lambda: not alive(orphans), lambda: f"the end of {alive(orphans)}")
            assert answers(f"{second.url}/healthz")
            assert_behind_login(second.mlflow_url, PASSWORD)
            children = descendants(second)
            os.killpg(second.pid, signal.SIGINT)  # As Ctrl-C does.
            assert second.popen.wait(60) == 0
            wait_for(lambda: not alive(children), lambda: f"the end of {alive(children)}", timeout=2)
            assert "Traceback" not in second.output() + (second.home / "serve.log").read_text()


def test_serve_says_which_port_is_taken(tmp_path):
    serve = Serve(tmp_path)
    with socket.create_server(("127.0.0.1", serve.ports[1])):
        assert serve.launch().popen.wait(60) == 2
    assert f"Port {serve.ports[1]} is taken" in serve.output()
    assert "--mlflow-port" in serve.output()


def test_the_demo_runs_from_a_wheel_though_its_ports_are_taken(tmp_path):
    def run(*command, **environment):
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", PROJECT)
    [wheel] = (tmp_path / "dist").iterdir()
    run(sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target", "site", wheel)
    installed = {"PYTHONPATH": str(tmp_path / "site"), "DIMPROBE_HOME": str(tmp_path / "home")}
    places = run(
        sys.executable, "-c", "import probing, service, tasks; print(probing, service, tasks)", **installed
    )
    assert places.count(str(tmp_path / "site")) == 3
    # A file of the user's must not be mistaken for our package.
    (tmp_path / "tasks.py").write_text("raise SystemExit('the wrong tasks')")

    with ExitStack() as taken:
        for port in (8000, 5001):
            with suppress(OSError):
                taken.enter_context(socket.create_server(("127.0.0.1", port)))
        output = run("site/bin/dimprobe", "demo", "--model", MINILM, **installed)

    [tense] = [line.split() for line in output.splitlines() if line.startswith("Tense ")]
    assert 0.3 < float(tense[tense.index("more") + 1]) < 1
    port = re.search(r"serve --port \d+ --mlflow-port (\d+)", output)[1]
    assert re.search(rf"@127.0.0.1:{port}/\?then=/experiments/\d+/runs/[0-9a-f]{{32}}", output)
    assert not answers(f"http://127.0.0.1:{port}/health")


def test_the_story_goes_from_a_csv_to_a_steered_model(tmp_path):
    def demo():
        command = [
            sys.executable,
            "-m",
            "service.cli",
            "demo",
            "--model",
            PYTHIA,
            "--story",
            tmp_path / "story",
        ]
        home = {"DIMPROBE_HOME": str(tmp_path / "home")}
        return subprocess.run(command, env=os.environ | home, capture_output=True, text=True)

    done = demo()
    assert done.returncode == 0, done.stderr
    reports = re.findall(r"Report: (.*)", done.stdout)
    assert [Path(each).parent.name for each in reports if Path(each).exists()] == [
        "neurons",
        "ablated",
        "steered",
    ]
    found = json.loads((tmp_path / "story/neurons/label-joint/result.json").read_text())
    # The spelling cannot know an adjective that it has not seen, and the model can.
    assert found["baselines"]["text"]["auroc"] < 0.7 < 0.9 < found["curves"]["auroc"][-1]
    assert len(found["cards"]) == 20
    assert "Judged" in done.stdout

    again = demo()
    assert (again.returncode, "has files already" in again.stderr) == (2, True)
