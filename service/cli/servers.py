"""`serve`, `api`, `worker`, `migrate`, `backup` and `restore`."""

import time
from contextlib import suppress
from pathlib import Path

import click

from probing.errors import DimprobeError
from service.launch.server import run_api
from service.launch.stack import Stack
from service.terminal import remark, say
from tasks.config import MLFLOW_USER, Config
from tasks.job import QUEUES
from tasks.storage.backups import holds_mlflow, restore_backup, write_backup
from tasks.stores import Stores
from tasks.worker.consumer import run_worker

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
    config = Config()
    log_file = config.home / "serve.log"
    stack = Stack(config, port, mlflow_port, log_file)
    login = f"  (log in as {MLFLOW_USER})" if stack.owns_mlflow and config.mlflow_password else ""
    say(f"API     {stack.api_url}  (documented at {stack.api_url}/docs)")
    say(f"MLflow  {stack.mlflow_url}{login}")
    say(f"State   {config.home}")
    say(f"Log     {log_file}")
    with suppress(KeyboardInterrupt), stack.running():
        if stack.runs_url:
            say(f"Runs    {stack.runs_url}")
        say("Ready. Ctrl-C stops everything.")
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
    run_api(Config(), host, port)


@click.command()
@click.option(
    "--queue",
    "queues",
    type=click.Choice(QUEUES),
    multiple=True,
    help="Take jobs from this queue only. Default: cpu, and gpu too where there is one.",
)
@click.option("--gpu", type=click.IntRange(0), help="The GPU to use. Default: the first that no worker has.")
@click.option(
    "--gpus", type=click.IntRange(1), default=1, help="Hold this many, for models that one cannot take."
)
def worker(queues: tuple[str, ...], gpu: int | None, gpus: int) -> None:
    """Run one worker alone. Ctrl-C or SIGTERM hands its job back."""
    run_worker(Config(), queues=list(queues) or None, gpu=gpu, gpus=gpus)


@click.command()
def migrate() -> None:
    """Create the job table, or bring it up to this version."""
    Stores(Config()).close()
    remark("The job table is up to date.")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def backup(file: Path) -> None:
    """Write the jobs, uploads and MLflow runs of DIMPROBE_HOME into FILE, a .tar.gz. The service may run on."""
    config = Config()
    if not (config.home / "jobs").is_dir():
        raise DimprobeError(f"{config.home} holds no jobs yet. To back up another folder, set DIMPROBE_HOME.")
    Stores(config).close()
    try:
        remark(f"Wrote {file}. Jobs in it: {write_backup(config, file)}.")
    except OSError as error:
        raise OSError(
            f"Cannot back up to {file}: {error}. Nothing was written. Try another place."
        ) from error
    if not holds_mlflow(config):
        remark("Warning: MLFLOW_TRACKING_URI keeps the runs elsewhere, so they are not in it.")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def restore(file: Path) -> None:
    """Unpack a backup into DIMPROBE_HOME, which may be at any path and must hold no jobs yet."""
    config = Config()
    count, lacking = restore_backup(config, file)
    remark(f"Restored {config.home}. Jobs in it: {count}.")
    if lacking:
        remark(f"Warning: the backup lacks the files of {len(lacking)} of them, such as {lacking[0]}.")
