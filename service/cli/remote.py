"""`submit`, and the commands about past jobs."""

from collections.abc import Sequence
from contextlib import chdir
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import click
from rich import filesize

from probing.errors import DimprobeError
from probing.outcomes.comparison import PairedResult, paired_tests
from probing.outcomes.folders import read_outcome
from probing.outcomes.probe import ProbeOutcome
from probing.report.verdict import MODEL_LABELLED
from probing.schema.curves import HEADLINES
from probing.schema.probe_request import ProbeSettings
from service.cli.options import (
    Abridged,
    given,
    json_option,
    name_option,
    out_option,
    place_options,
    settings_options,
    tag_option,
    tags_option,
    url_option,
)
from service.cli.place import Place, history, is_at_home, say_where, show, split_place
from service.client.client import Client, find
from service.client.jobs import comparison_of, probe_of
from service.documents import JobStatus
from service.terminal import print_json, print_table, remark, say
from tasks.job import State, stands_for_job
from tasks.kinds import PROBE, kind_named, settings_of
from tasks.planning import changes, filing_of, request_behind, settings_from_anywhere

_id_argument = click.argument("job_id", metavar="ID")


@click.command(cls=Abridged)
@click.argument("dataset", metavar="DATASET")
@settings_options(ProbeSettings, skip={"dataset"})
@click.option(
    "--upload/--no-upload", default=True, help="Send local files, or take every path as the server's."
)
@click.option("--time-limit", type=click.IntRange(1), help="Seconds that the job may run.")
@click.option("--idempotency-key", help="Repeating the command with the same key makes no second job.")
@click.option("--wait", is_flag=True, help="Wait, and print the results instead of the id.")
@name_option
@tags_option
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
@click.option("--dataset", help="List only jobs on this dataset.")
@click.option("--model", help="List only jobs on this model.")
@click.option("--study", "parent_id", metavar="ID", help="List only this study's probes.")
@click.option("--name", help="List only jobs with this name.")
@tag_option("List only jobs with this tag.")
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True, help="The most jobs to list.")
@url_option
@json_option
def status(job_id: str | None, limit: int, url: str | None, as_json: bool, **filters: Any) -> None:
    """Show where a job stands, or list the newest jobs."""
    if job_id is not None:
        if given(filters):
            raise click.UsageError("Filters are for the list of jobs. Give them or an id, not both.")
        with history(url, job_id) as client:
            show(client.job(job_id).last_status, as_json)
        return
    with history(url) as client:
        jobs = [job.last_status for job in islice(client.jobs(**filters), limit)]
    if as_json:
        print_json({"items": [job.model_dump(mode="json") for job in jobs]})
    else:
        print_table(["Id", "Kind", "State", "Created", "Dataset", "Model", "Name"], map(_row, jobs))


def _row(job: JobStatus) -> list[str | None]:
    created = f"{job.created_at.astimezone():%Y-%m-%d %H:%M}"
    return [job.id, job.kind, job.state, created, job.dataset_name, job.model, job.name]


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
    if is_at_home(url, job_id):
        from service.cli.home_jobs import catch_up  # noqa: PLC0415 (Flask, Celery and SQLAlchemy)

        catch_up(job_id, with_mlflow=wait)
    with history(url, job_id) as client:
        job = client.job(job_id)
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
    with history(url, job_id) as client:
        show(client.job(job_id).cancel(), as_json)


@click.command()
@_id_argument
@url_option
@json_option
def retry(job_id: str, url: str | None, as_json: bool) -> None:
    """Queue again a job, or the probes of a study, that did not succeed."""
    with history(url, job_id) as client:
        show(client.job(job_id).retry(), as_json)


@click.command()
@click.argument("result")
@place_options(without={"--submit", "--wait", "--url", "--name", "--tag"})
@url_option
def rerun(result: str, url: str | None, **options: Any) -> None:
    """Repeat a job with the settings that it ran with, and say what has changed since.

    RESULT is a job's id, or the folder that `run`, `study`, `patch` or `steer` wrote. A job of the service is
    repeated there, if that is running.
    """
    place, _ = split_place(options)
    if not stands_for_job(result):
        found = _rerun_folder(Path(result).expanduser(), place)
    elif is_at_home(url, result):
        found = _rerun_here(result, place)
    else:
        if place.allow_pickle:
            raise click.UsageError("--allow-pickle is for work done here, and this job is the service's.")
        job = Client(url).rerun(result)
        remark(f"Job {job.id} is queued. It goes on if you interrupt this command.")
        show(job.wait(), place.as_json)
        say_where(job, place.out)
        found = job.changes()
    remark(
        "\n  ".join(["Changed since the original:", *found])
        if found
        else "Nothing has changed since the original."
    )


def _rerun_folder(folder: Path, place: Place) -> list[str]:
    before = read_outcome(folder)
    if before is None:
        raise DimprobeError(
            f"{folder} is not a folder that `run`, `study`, `patch` or `steer` wrote with --out. Give one, or a "
            "job's id."
        )
    request = request_behind(before) if isinstance(before, ProbeOutcome) else before.settings
    return changes(before, place.run_here(request, fresh=True))


def _rerun_here(job_id: str, place: Place) -> list[str]:
    from service.cli.home_jobs import finished  # noqa: PLC0415 (Flask, Celery and SQLAlchemy)

    job, outcome = finished(job_id)
    before = kind_named(job.kind).outcome_model.model_validate_json(outcome)
    place = replace(place, out=place.out and place.out.absolute(), filing=filing_of(job))
    is_there = job.workdir and Path(job.workdir).is_dir()
    with chdir(job.workdir if job.workdir and is_there else Path.cwd()):
        settings = settings_of(job.kind, job.settings) if is_there else settings_from_anywhere(job)
        after = place.run_here(settings, fresh=True, rerun_of=job.id)
    return changes(before, after)


@click.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option(
    "--older-than",
    "days",
    metavar="DAYS",
    type=click.FloatRange(0, 100_000),
    help="In place of ids: all jobs and uploads that old, but for those in use.",
)
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
@url_option
@json_option
def delete(ids: tuple[str, ...], days: float | None, dry_run: bool, url: str | None, as_json: bool) -> None:
    """Delete finished jobs and uploads, with their files and their MLflow runs."""
    if bool(ids) == (days is not None):
        raise click.UsageError("Give ids or --older-than, and not both.")
    first = ids[0] if ids else None
    at_home = is_at_home(url, first)
    with history(url, first) as client:
        deletion = client.delete(*ids, older_than_days=days, dry_run=dry_run)
    if at_home and not dry_run:
        from service.cli.home_jobs import erase_runs_now  # noqa: PLC0415 (Flask, Celery and SQLAlchemy)

        erase_runs_now()
    if as_json:
        print_json(deletion)
        return
    if rows := [[each.id, each.kind, each.name, filesize.decimal(each.size)] for each in deletion.deleted]:
        print_table(["Id", "Kind", "Name", "Size"], rows)
    for reason in deletion.kept.values():
        say(f"Kept: {reason}")
    total = filesize.decimal(sum(each.size for each in deletion.deleted))
    say(f"{'Would delete' if dry_run else 'Deleted'} {len(rows)}, with {total} of files.")


@click.command()
@click.argument("first")
@click.argument("second")
@click.option("--attribute", help="Compare only this attribute.")
@click.option(
    "--layers",
    type=(int, int),
    help="The layer of the first, and that of the second. For a joint search, its deepest.",
)
@click.option("-k", type=int, help="Compare at this many dimensions. Default: as many as both have.")
@click.option(
    "--figure",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also draw their curves, for print, into this .pdf, .svg or .png file.",
)
@url_option
@json_option
def compare(
    first: str, second: str, figure: Path | None, url: str | None, as_json: bool, **choices: Any
) -> None:
    """Test whether one probe beats another on the same test examples.

    FIRST and SECOND are each a job's id or a folder of a probe's files.
    """
    serving = click.get_current_context().with_resource
    found = [
        find(serving(history(url, probe)) if stands_for_job(probe) else Client(url), probe, PROBE.name)
        for probe in (first, second)
    ]
    sides = [probe_of(each) for each in found]
    pairs = paired_tests(sides[0], sides[1], **choices)
    both = comparison_of(found, [result for side in sides for result in side.results])
    if figure:
        paired = [
            result
            for position, side in enumerate(sides)
            for result in side.results
            if any(
                (result.attribute, result.layer_label) == (pair.attribute, pair.layers[position])
                for pair in pairs
            )
        ]
        replace(both, results=paired).save_figure(figure)
    if as_json:
        print_json({"pairs": [asdict(pair) for pair in pairs]})
    else:
        _print_paired(pairs)
    if both.curves_url:
        remark(f"MLflow: {both.curves_url}")


def _print_paired(pairs: Sequence[PairedResult]) -> None:
    say("First minus second, on the same test examples:\n")
    print_table(
        ["Attribute", "Layers", "Dimensions", "Score", "Difference", "95% interval", "p"],
        [
            [
                *(
                    pair.attribute,
                    " vs ".join(map(str, pair.layers)),
                    pair.test.k,
                    score.label,
                    difference.estimate,
                ),
                *(f"{difference.low:z.3f} to {difference.high:z.3f}", f"{difference.p_value:.4f}"),
            ]
            for pair in pairs
            for score in HEADLINES
            if (difference := getattr(pair.test, score.name, None))
        ],
    )
    if any(pair.model_labelled for pair in pairs):
        say(MODEL_LABELLED)
