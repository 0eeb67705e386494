"""The commands that work through the API."""

from itertools import islice
from pathlib import Path
from typing import Any

import click

from probing.schema.probe_request import ProbeSettings
from service.cli.options import given, json_option, out_option, settings_options, url_option
from service.cli.place import say_where, split_place
from service.cli.printers import show
from service.client import Client
from service.documents import JobStatus
from service.terminal import print_json, print_table
from tasks.job import State

_id_argument = click.argument("job_id", metavar="ID")


@click.command()
@click.argument("treebank", metavar="DATASET")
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
def submit(**options: Any) -> None:
    """Queue a probe through the API, and print its id.

    DATASET is as for `run`, or an archive. One on this machine is uploaded first.
    """
    place, request = split_place(options | {"submit": True})
    place.queue(lambda client: client.submit(**request))


@click.command()
@click.argument("job_id", metavar="[ID]", required=False)
@click.option("--kind", help="List only jobs of this kind, such as probe or study.")
@click.option(
    "--state", type=click.Choice([state.value for state in State]), help="List only jobs in this state."
)
@click.option("--dataset", "--treebank", "treebank", help="List only jobs on this dataset.")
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
        show(Client(url).job(job_id).last_status, as_json)
        return
    jobs = [job.last_status for job in islice(Client(url).jobs(**filters), limit)]
    if as_json:
        print_json({"items": [job.model_dump(mode="json") for job in jobs]})
    else:
        print_table(["Id", "Kind", "State", "Created", "Dataset", "Model"], map(_row, jobs))


def _row(job: JobStatus) -> list[str | None]:
    created = f"{job.created_at.astimezone():%Y-%m-%d %H:%M}"
    return [job.id, job.kind, job.state, created, job.treebank_name, job.model]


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
    job = Client(url).job(job_id)
    outcome = job.wait() if wait else job.results()
    if as_csv:
        click.echo(job.csv(), nl=False)
    else:
        show(outcome, as_json)
    say_where(job, out)


@click.command()
@_id_argument
@url_option
@json_option
def cancel(job_id: str, url: str | None, as_json: bool) -> None:
    """Stop a queued or running job."""
    show(Client(url).job(job_id).cancel(), as_json)


@click.command()
@_id_argument
@url_option
@json_option
def retry(job_id: str, url: str | None, as_json: bool) -> None:
    """Queue again a job, or the probes of a study, that did not succeed."""
    show(Client(url).job(job_id).retry(), as_json)
