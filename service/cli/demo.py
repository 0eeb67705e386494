"""`demo`: the service from start to stop, with some work sent through it."""

import shlex
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import click

from probing.data.sample import write_reviews
from probing.io.disk import Environment
from service.cli.place import show
from service.cli.servers import API_PORT, MLFLOW_PORT
from service.client.client import Client
from service.client.jobs import RemoteJob, report_status
from service.launch.stack import Stack, usual_or_free_port
from service.terminal import remark, say, show_progress
from tasks.config import Config

_WRITER = "openai-community/gpt2"
_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@click.command()
@click.option("--model", help="The model to probe. Default: mBERT, or with --story GPT-2.")
@click.option(
    "--story",
    type=click.Path(file_okay=False, path_type=Path),
    help="Go from generated reviews to a steered model, and leave the data and the reports in this new folder.",
)
def demo(model: str | None, story: Path | None) -> None:
    """Start the service, probe a generated corpus through it, and stop."""
    if story and story.exists() and any(story.iterdir()):
        raise click.UsageError(f"{story} has files already. Remove it, or give --story another folder.")
    config = Config()
    port, mlflow_port = usual_or_free_port(API_PORT), usual_or_free_port(MLFLOW_PORT)
    remark("Starting the API, MLflow and a worker…")
    stack = Stack(config, port, mlflow_port, config.home / "demo.log")
    with stack.running():
        client = Client(stack.api_url)
        if story:
            job = _tell_story(stack, client, model or _WRITER, story)
        else:
            remark(f"POST {stack.api_url}/api/v1/probes")
            job = _show_when_done(stack, client.submit("sample", **({"model": model} if model else {})))
    status = job.last_status
    if status.tracking != "logged":
        remark(f"Warning: the result is not in MLflow yet. {status.tracking_error or ''}")
        return
    say(f"\nTo see the curves, figures and report in MLflow, run\n    {_serve_command(port, mlflow_port)}")
    say(f"and open\n    {stack.mlflow_link(status.mlflow_url)}")


def _tell_story(stack: Stack, client: Client, model: str, folder: Path) -> RemoteJob[Any]:
    """The README's requests. Returns the probe."""
    write_reviews(folder)

    def step(heading: str, name: str, job: RemoteJob[Any]) -> RemoteJob[Any]:
        say(f"\n── {heading} ──")
        say(f"Report: {_show_when_done(stack, job).download(folder / name) / 'report.html'}")
        return job

    probe = step(
        "Which neurons encode a review's sentiment? The report has a card for each.",
        "neurons",
        client.submit(folder / "reviews.csv", model=model, pooling="last", group_column="adjective"),
    )
    ablation = client.ablate(
        folder / "reviews.csv", model=model, values=["negative"], group_column="adjective", from_result=probe
    )
    step("Which neurons does the model rely on?", "ablated", ablation)
    steering = client.steer(probe, folder / "prompts.txt", toward="negative", max_new_tokens=8, judge=_JUDGE)
    step("What does it write when they are moved?", "steered", steering)
    return probe


def _show_when_done(stack: Stack, job: RemoteJob[Any]) -> RemoteJob[Any]:
    with show_progress() as progress:
        while not (status := job.status()).state.is_final:
            report_status(status, progress)
            stack.revive()
            time.sleep(0.25)
    outcome = job.wait()
    say()
    show(outcome)
    return job


def _serve_command(port: int, mlflow_port: int) -> str:
    # `make demo` runs this from a virtual environment that is not on the PATH.
    installed = Path(sys.executable).with_name("dimprobe")
    is_on_path = shutil.which("dimprobe") == str(installed) or not installed.exists()
    words = ["dimprobe" if is_on_path else str(installed), "serve"]
    if (port, mlflow_port) != (API_PORT, MLFLOW_PORT):
        words += ["--port", str(port), "--mlflow-port", str(mlflow_port)]
    home = Environment().home
    return (f"DIMPROBE_HOME={shlex.quote(str(home))} " if home else "") + shlex.join(words)
