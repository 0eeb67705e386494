"""`study`."""

from pathlib import Path

import click

from service.cli.jobs import announce_or_follow
from service.cli.local import anchored_model, run_here
from service.cli.options import (
    check_place,
    given,
    json_option,
    out_option,
    pickle_option,
    submit_option,
    url_option,
    wait_option,
)
from service.cli.tables import print_plan, print_study
from service.terminal import print_json, remark


@click.command()
@click.argument("source", metavar="FILE.toml")
@click.option("--ud-folder", help="Read UD names from this folder, and skip those that it lacks.")
@click.option("--dry-run", is_flag=True, help="List the work and the downloads, and do neither.")
@click.option("--fresh", is_flag=True, help="Run every probe again instead of resuming.")
@submit_option
@wait_option
@url_option
@pickle_option
@out_option
@json_option
def study(
    source: str,
    ud_folder: str | None,
    dry_run: bool,
    fresh: bool,
    submit: bool,
    wait: bool,
    url: str | None,
    allow_pickle: bool,
    out: Path | None,
    as_json: bool,
) -> None:
    """Probe many treebanks with many models, and compare them.

    Give a TOML file, or 'paper' for the paper's whole experiment. Running a study again does only what it
    left undone.
    """
    from probing.study.plan import plan_study
    from probing.study.study_request import load_study

    check_place(submit, for_api=wait or url, for_here={"--fresh": fresh, "--allow-pickle": allow_pickle})
    overrides = given({"ud_folder": ud_folder})
    if submit and not dry_run:
        from service.client import Client

        announce_or_follow(
            lambda: Client(url).study(source, **overrides), wait=wait, out=out, as_json=as_json
        )
        return
    settings = load_study(source, overrides)
    models = [entry.model_copy(update={"model": anchored_model(entry.model)}) for entry in settings.models]
    settings = settings.model_copy(update={"models": models})
    if dry_run:
        (print_json if as_json else print_plan)(plan_study(settings))
        return
    show = print_json if as_json else print_study
    outcome = run_here("study", settings, show, out=out, allow_pickle=allow_pickle, fresh=fresh)
    if outcome.summary.failed:
        remark(
            f"Warning: {len(outcome.summary.failed)} of the probes failed. The same command tries them again."
        )
