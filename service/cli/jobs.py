"""The commands that work through the API."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from probing.schema.probe_request import ProbeSettings
from service.cli.options import given, json_option, out_option, settings_options, url_option
from service.cli.tables import print_probe, print_study
from service.cli.tagger_tables import print_evaluation, print_tagging, print_training
from service.terminal import print_json, print_table, remark, say
from tasks.job import State

if TYPE_CHECKING:
    from service.client import Client, RemoteJob
    from service.documents import JobStatus

PRINTERS: dict[str, Callable[[Any], None]] = {
    "probe": print_probe,
    "study": print_study,
    "tagger": print_training,
    "evaluation": print_evaluation,
    "tagging": print_tagging,
}
"""How each kind of job's results are shown to people."""

_id_argument = click.argument("job_id", metavar="ID")


@click.command()
@click.argument("treebank")
@settings_options(ProbeSettings, skip={"treebank"})
@click.option(
    "--upload/--no-upload", default=True, help="Send local files, or take every path as the server's."
)
@click.option("--time-limit", type=click.IntRange(1), help="Seconds that the job may run.")
@click.option("--idempotency-key", help="Repeating the command with the same key makes no second job.")
@click.option("--wait", is_flag=True, help="Wait, and print the results instead of the id.")
@url_option
@out_option
@json_option
def submit(wait: bool, url: str | None, out: Path | None, as_json: bool, **options: Any) -> None:
    """Queue a probe through the API, and print its id.

    TREEBANK is as for `run`, or an archive. One on this machine is uploaded first.
    """
    announce_or_follow(lambda: _client(url).submit(**given(options)), wait=wait, out=out, as_json=as_json)


@click.command()
@click.argument("job_id", metavar="[ID]", required=False)
@click.option("--kind", help="List only jobs of this kind, such as probe or study.")
@click.option(
    "--state", type=click.Choice([state.value for state in State]), help="List only jobs in this state."
)
@click.option("--treebank", help="List only jobs on this treebank.")
@click.option("--model", help="List only jobs on this model.")
@click.option("--study", "parent_id", metavar="ID", help="List only this study's probes.")
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, help="The most jobs to list.")
@url_option
@json_option
def status(job_id: str | None, limit: int, url: str | None, as_json: bool, **filters: str | None) -> None:
    """Show where a job stands, or list the newest jobs."""
    if job_id is not None:
        if given(filters):
            raise click.UsageError("Filters are for the list of jobs. Give them or an id, not both.")
        _show_status(_client(url).job(job_id).last_status, as_json)
        return
    jobs = [job.last_status for job in islice(_client(url).jobs(**filters), limit)]
    if as_json:
        print_json({"items": [job.model_dump(mode="json") for job in jobs]})
    else:
        print_table(
            ["Id", "Kind", "State", "Created", "Treebank", "Model"],
            [
                [
                    job.id,
                    job.kind,
                    job.state,
                    f"{job.created_at.astimezone():%Y-%m-%d %H:%M}",
                    job.treebank_name,
                    job.model,
                ]
                for job in jobs
            ],
        )


@click.command()
@_id_argument
@click.option("--wait", is_flag=True, help="Wait for the job to finish.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with one row per result and step.")
@url_option
@out_option
@json_option
def results(job_id: str, wait: bool, as_csv: bool, url: str | None, out: Path | None, as_json: bool) -> None:
    """Print a finished job's results."""
    if as_csv and as_json:
        raise click.UsageError("Choose one of --csv and --json.")
    job = _client(url).job(job_id)
    outcome = job.wait() if wait else job.results()
    if as_csv:
        click.echo(job.csv(), nl=False)
    else:
        _show_outcome(job, outcome, as_json)
    _say_where(job, out)


@click.command()
@_id_argument
@url_option
@json_option
def cancel(job_id: str, url: str | None, as_json: bool) -> None:
    """Stop a queued or running job."""
    _show_status(_client(url).job(job_id).cancel(), as_json)


@click.command()
@_id_argument
@url_option
@json_option
def retry(job_id: str, url: str | None, as_json: bool) -> None:
    """Queue again a job, or the probes of a study, that did not succeed."""
    _show_status(_client(url).job(job_id).retry(), as_json)


def announce_or_follow(
    start: "Callable[[], RemoteJob[Any]]", *, wait: bool, out: Path | None, as_json: bool
) -> None:
    """Start a job of any kind, and print its id or, with `wait`, its results."""
    if out and not wait:
        raise click.UsageError("There are files to copy only once the job has finished. Add --wait.")
    job = start()
    if not wait:
        print_json(job.last_status) if as_json else say(job.id)
        remark(job.last_status.waiting or f"Queued. Follow it with: dimprobe results {job.id} --wait")
        return
    remark(f"Job {job.id} is queued. It goes on if you interrupt this command.")
    _show_outcome(job, job.wait(), as_json)
    _say_where(job, out)


def _client(url: str | None) -> "Client":
    from service.client import Client

    return Client(url)


def _show_outcome(job: "RemoteJob[Any]", outcome: Any, as_json: bool) -> None:
    (print_json if as_json else PRINTERS[job.last_status.kind])(outcome)


def _say_where(job: "RemoteJob[Any]", out: Path | None) -> None:
    if out:
        remark(f"Files: {job.download(out)}")
    if job.last_status.mlflow_url:
        remark(f"MLflow: {job.last_status.mlflow_url}")


def _show_status(job: "JobStatus", as_json: bool) -> None:
    if as_json:
        print_json(job)
        return
    share = f" ({job.progress.done / job.progress.total:.0%})" if job.progress.total else ""
    lines = {
        "Job": f"{job.id} ({job.kind})",
        "State": job.state,
        "Stage": job.stage and not job.state.is_final and job.stage + share,
        "Waiting": job.waiting,
        "Probes": ", ".join(f"{count} {state}" for state, count in job.members.items()),
        "Treebank": job.treebank_name,
        "Model": job.model,
        "Attempts": job.attempts,
        "Error": job.error,
        "MLflow": f"behind: {job.tracking_error}" if job.tracking_error else job.mlflow_url or job.run_id,
    }
    for label, text in lines.items():
        if text:
            say(f"{label:<9} {text}")
