"""The commands that run an installation and look after it."""

import shlex
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import click
from pydantic_core import to_jsonable_python
from rich import filesize

from probing.encoders.cache import CachedVectors, list_entries, remove_oldest, size_limit, vectors_folder
from probing.errors import DimprobeError
from probing.io.disk import list_answers, prune_answers
from probing.io.downloads import Download, list_downloads
from service.cli.options import json_option
from service.launch.stack import Stack, run_api
from service.terminal import print_json, print_table, remark, say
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
    say(f"State   {config.home}")
    say(f"Log     {log_file}")
    with suppress(KeyboardInterrupt), stack.running():
        say(f"API     {stack.docs_link}")
        say(f"MLflow  {stack.mlflow_link()}")
        say("Ready. These links log you in, so keep them to yourself. Ctrl-C stops everything.")
        while True:
            time.sleep(0.5)
            stack.revive()
    remark("Stopped.")


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@_port_option
def api(host: str, port: int) -> None:
    """Run the API alone."""
    run_api(Config(), host, port)


@click.command()
def secrets() -> None:
    """Print the API's token and MLflow's login, for curl and your own MLflow scripts.

    Load them into a shell with: eval "$(dimprobe secrets)"
    """
    config = Config().with_secrets()
    variables = {
        "DIMPROBE_TOKEN": config.token,
        "MLFLOW_TRACKING_USERNAME": MLFLOW_USER,
        "MLFLOW_TRACKING_PASSWORD": config.mlflow_password,
    }
    for name, value in variables.items():
        click.echo(f"export {name}={shlex.quote(str(value))}")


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


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def cache(context: click.Context, as_json: bool) -> None:
    """List the cached vectors and downloads, the most recently used first, or prune them."""
    if context.invoked_subcommand:
        if as_json:
            raise click.UsageError(f"Put --json after {context.invoked_subcommand}.")
        return
    entries, limit, folder = list_entries(), size_limit(), vectors_folder()
    downloads = list_downloads()
    if as_json:
        print_json(
            to_jsonable_python({"folder": folder, "limit": limit, "entries": entries, "downloads": downloads})
        )
    else:
        _print_entries(entries)
        say(f"{_total(entries)} of at most {filesize.decimal(limit)}, in {folder}")
        if answers := sum(each.size for each in list_answers()):
            say(f"{filesize.decimal(answers)} of cards and other small results, which are pruned too.")
        if downloads:
            say()
            _print_downloads(downloads)
            say(f"{_total(downloads)} of downloads, which `dimprobe cache prune --downloads` removes.")


@cache.command()
@click.option("--keep-gb", type=click.FloatRange(0, 1e9), help="Stop once this many gigabytes remain.")
@click.option("--unused-days", type=click.FloatRange(0, 1e6), help="Spare what was used in this many days.")
@click.option(
    "--downloads", is_flag=True, help="Remove downloaded datasets and fastText models, not vectors."
)
@json_option
def prune(keep_gb: float | None, unused_days: float | None, downloads: bool, as_json: bool) -> None:
    """Remove cached vectors, the least recently used first; by default, all that are not being written."""
    kept: list[Any] = list_downloads() if downloads else list_entries()
    removed = remove_oldest(kept, int((keep_gb or 0) * 10**9), unused_days or 0)
    answers = 0 if downloads else prune_answers((keep_gb or 0) * 10**9, unused_days or 0)
    if as_json:
        print_json({"removed": to_jsonable_python(removed)})
    else:
        (_print_downloads if downloads else _print_entries)(removed)
        say(f"Removed {filesize.decimal(answers + sum(each.size for each in removed))}.")


def _print_downloads(downloads: list[Download]) -> None:
    if rows := [[unquote(each.path.name), *_size_and_use(each)] for each in downloads]:
        print_table(["Download", "Size", "Last used"], rows)


def _print_entries(entries: list[CachedVectors]) -> None:
    rows = [
        [
            *(entry.key[:8], entry.model, entry.words),
            " ".join([*map(str, entry.layers), *(f"({layer})" for layer in entry.unfinished_layers)]),
            *_size_and_use(entry),
        ]
        for entry in entries
    ]
    if rows:
        print_table(["Key", "Model", "Words", "Layers (unfinished)", "Size", "Last used"], rows)


def _size_and_use(kept: CachedVectors | Download) -> list[str]:
    return [filesize.decimal(kept.size), f"{kept.last_used.astimezone():%Y-%m-%d %H:%M}"]


def _total(entries: list[CachedVectors] | list[Download]) -> str:
    return filesize.decimal(sum(entry.size for entry in entries))
