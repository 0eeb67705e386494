"""`demo`."""

import os
import shlex
import shutil
import sys
import time
from pathlib import Path

import click

from service.cli.servers import API_PORT, MLFLOW_PORT
from service.cli.tables import print_probe
from service.terminal import remark, say, show_progress
from tasks.config import Config


@click.command()
@click.option("--model", help="The model to probe. Default: mBERT.")
def demo(model: str | None) -> None:
    """Start the service, probe a generated corpus through it, and stop."""
    from service.client import Client
    from service.launch.ports import usual_or_free_port
    from service.launch.stack import running_stack
    from service.remote.job import report_status

    config = Config.from_environment()
    port, mlflow_port = usual_or_free_port(API_PORT), usual_or_free_port(MLFLOW_PORT)
    remark("Starting the API, MLflow and a worker…")
    with running_stack(config, port, mlflow_port, log_file=config.home / "demo.log") as stack:
        remark(f"POST {stack.api_url}/api/v1/probes")
        job = Client(stack.api_url).submit("sample", **({"model": model} if model else {}))
        with show_progress() as progress:
            while not (status := job.status()).state.is_final:
                report_status(status, progress)
                stack.revive()
                time.sleep(0.25)
        outcome = job.wait()
        say()
        print_probe(outcome)
    status = job.last_status
    if status.tracking != "logged":
        remark(f"Warning: the result is not in MLflow yet. {status.tracking_error or ''}")
        return
    say(f"\nTo see the curves, figures and report in MLflow, run\n    {_serve_command(port, mlflow_port)}")
    say(f"and open\n    {status.mlflow_url}")


def _serve_command(port: int, mlflow_port: int) -> str:
    # `make demo` runs this from a virtual environment that is not on the PATH.
    installed = Path(sys.executable).with_name("dimprobe")
    is_on_path = shutil.which("dimprobe") == str(installed) or not installed.exists()
    words = ["dimprobe" if is_on_path else str(installed), "serve"]
    if (port, mlflow_port) != (API_PORT, MLFLOW_PORT):
        words += ["--port", str(port), "--mlflow-port", str(mlflow_port)]
    home = os.environ.get("DIMPROBE_HOME")
    return (f"DIMPROBE_HOME={shlex.quote(home)} " if home else "") + shlex.join(words)
