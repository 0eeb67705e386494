"""`tagger train`, `tagger evaluate` and `tagger tag`."""

import io
from pathlib import Path
from typing import Any

import click

from probing.errors import DimprobeError
from probing.schema.fields import parse_settings
from probing.schema.tagger_jobs import EvaluationSettings, TaggerSettings, TaggingSettings
from service.cli.jobs import announce_or_follow
from service.cli.local import anchored_model, run_here
from service.cli.options import (
    check_place,
    given,
    json_option,
    out_option,
    pickle_option,
    settings_options,
    submit_option,
    url_option,
    wait_option,
)
from service.cli.tagger_tables import print_evaluation, print_tagging, print_training
from service.terminal import print_json, working


@click.group()
def tagger() -> None:
    """Label a language that has few labels."""


@tagger.command()
@settings_options(TaggerSettings)
@click.option("--fresh", is_flag=True, help="Start again instead of resuming, and replace a tagger in --out.")
@submit_option
@wait_option
@url_option
@pickle_option
@out_option
@json_option
def train(
    fresh: bool,
    submit: bool,
    wait: bool,
    url: str | None,
    allow_pickle: bool,
    out: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Train a tagger, and record it in MLflow.

    The same command takes an interrupted training up at its last finished epoch.
    """
    from probing.tagger.card import CARD_FILE

    check_place(submit, for_api=wait or url, for_here={"--allow-pickle": allow_pickle})
    if out and (out / CARD_FILE).exists() and not fresh:
        raise DimprobeError(
            f"{out} already holds a tagger. Choose another folder, or replace it with --fresh."
        )
    request = given(options)
    if submit:
        from service.client import Client

        announce_or_follow(lambda: Client(url).train_tagger(**request), wait=wait, out=out, as_json=as_json)
        return
    settings = parse_settings(TaggerSettings, request)
    settings = settings.model_copy(update={"encoder": settings.encoder and anchored_model(settings.encoder)})
    show = print_json if as_json else print_training
    run_here("tagger", settings, show, out=out, allow_pickle=allow_pickle, fresh=fresh)


@tagger.command()
@click.argument("tagger", metavar="FOLDER")
@click.argument("treebank")
@settings_options(EvaluationSettings, skip={"tagger", "treebank"})
@submit_option
@wait_option
@url_option
@pickle_option
@json_option
def evaluate(
    submit: bool, wait: bool, url: str | None, allow_pickle: bool, as_json: bool, **options: Any
) -> None:
    """Score a tagger against a treebank, and record it in MLflow.

    FOLDER is what `train --out` wrote or, with --submit, the id of the job that trained the tagger.
    """
    check_place(submit, for_api=wait or url, for_here={"--allow-pickle": allow_pickle})
    request = given(options)
    if submit:
        from service.client import Client

        announce_or_follow(
            lambda: Client(url).evaluate_tagger(**request), wait=wait, out=None, as_json=as_json
        )
        return
    settings = parse_settings(EvaluationSettings, request)
    show = print_json if as_json else print_evaluation
    run_here("evaluation", settings, show, out=None, allow_pickle=allow_pickle)


@tagger.command()
@click.argument("tagger", metavar="FOLDER")
@click.argument("file")
@settings_options(TaggingSettings, skip={"tagger", "file"})
@submit_option
@url_option
@pickle_option
def tag(submit: bool, url: str | None, allow_pickle: bool, **options: Any) -> None:
    """Print FILE as CoNLL-U, with a tagger's labels and its confidence in each.

    FOLDER is what `train --out` wrote or, with --submit, the id of the job that trained the tagger. FILE is
    CoNLL-U, or has one tokenised sentence on each line.
    """
    from probing.schema.tagger_jobs import TAGGED_FILE

    check_place(submit, for_api=url, for_here={"--allow-pickle": allow_pickle})
    if submit:
        from service.client import Client

        job = Client(url).tag(**given(options))
        outcome, tagged = job.wait(), job.artifact(TAGGED_FILE)
    else:
        settings, text = parse_settings(TaggingSettings, given(options)), io.StringIO()
        with working() as progress:
            from probing.tagger.tagging import tag_file

            outcome = tag_file(settings, text, progress, allow_pickle=allow_pickle)
        tagged = text.getvalue().encode()
    click.echo(tagged, nl=False)  # As bytes: CoNLL-U is UTF-8 whatever the terminal is.
    print_tagging(outcome)
