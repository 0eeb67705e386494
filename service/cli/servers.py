"""`serve`, `api`, `worker` and `migrate`."""

import time
from contextlib import suppress

import click

from service.terminal import remark, say
from tasks.config import Config
from tasks.job import QUEUES

API_PORT = 8000
MLFLOW_PORT = 5001
_PORT = click.IntRange(1, 65535)

_port_option = click.option("--port", type=_PORT, default=API_PORT, show_default=True, help="The API's port.")


@click.command()
@_port_option
@click.option("--mlflow-port", type=_PORT, default=MLFLOW_PORT, show_default=True, help="MLflow's port.")
def serve(port: int, mlflow_port: int) -> None:
    """Run the API, MLflow and a worker until Ctrl-C.

    All listen on this machine only. Jobs are queued in SQLite, or in Redis if DIMPROBE_BROKER_URL is set.
    """
    from service.launch.stack import running_stack

    config = Config.from_environment()
    remark("Starting the API, MLflow and a worker…")
    with suppress(KeyboardInterrupt), running_stack(config, port, mlflow_port) as stack:
        say(f"API     {stack.api_url}  (documented at {stack.api_url}/docs)")
        say(f"MLflow  {stack.mlflow_url}")
        if stack.runs_url:
            say(f"Runs    {stack.runs_url}")
        say(f"State   {config.home}")
        say("Ctrl-C stops everything.")
        while True:
            time.sleep(0.5)
            stack.revive()
    remark("Stopped.")


@click.command()
@click.option(
    "--host", default="127.0.0.1", show_default=True, help="Any other address needs DIMPROBE_TOKEN."
)
@_port_option
def api(host: str, port: int) -> None:
    """Run the API alone."""
    from service.launch.api import run_api

    run_api(Config.from_environment(), host, port)


@click.command()
@click.option(
    "--queue",
    "queues",
    type=click.Choice(QUEUES),
    multiple=True,
    help="Take jobs from this queue only. Default: cpu, and gpu too where there is one.",
)
@click.option("--gpu", type=click.IntRange(0), help="The GPU to use. Default: the first that no worker has.")
def worker(queues: tuple[str, ...], gpu: int | None) -> None:
    """Run one worker alone. Ctrl-C or SIGTERM hands its job back."""
    from tasks.worker import run_worker

    run_worker(Config.from_environment(), queues=list(queues) or None, gpu=gpu)


@click.command()
def migrate() -> None:
    """Create the job table, or bring it up to this version."""
    from tasks.backend import Backend

    Backend(Config.from_environment()).close()
    remark("The job table is up to date.")
