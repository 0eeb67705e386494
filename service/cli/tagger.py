"""`tagger train`, `tagger evaluate` and `tagger tag`."""

import io
from typing import Any

import click

from probing.errors import DimprobeError
from probing.operations.context import Context
from probing.schema.fields import parse_settings
from probing.schema.tagger_jobs import TAGGED_FILE, EvaluationSettings, TaggerSettings, TaggingSettings
from probing.tagger.card import CARD_FILE
from service.cli.options import place_options, settings_options
from service.cli.place import split_place
from service.cli.printers import show
from service.client.client import Client
from service.terminal import Working


@click.group()
def tagger() -> None:
    """Label a language that has few labels."""


@tagger.command()
@settings_options(TaggerSettings)
@click.option("--fresh", is_flag=True, help="Start again instead of resuming, and replace a tagger in --out.")
@place_options()
def train(fresh: bool, **options: Any) -> None:
    """Train a tagger, and record it in MLflow.

    The same command takes an interrupted training up at its last finished epoch.
    """
    place, request = split_place(options)
    if place.out and (place.out / CARD_FILE).exists() and not fresh:
        raise DimprobeError(
            f"{place.out} already holds a tagger. Choose another folder, or replace it with --fresh."
        )
    place.queue_or_run(TaggerSettings, Client.train_tagger, request, fresh)


@tagger.command()
@click.argument("tagger", metavar="FOLDER")
@click.argument("dataset", metavar="DATASET")
@settings_options(EvaluationSettings, skip={"tagger", "dataset"})
@place_options(without={"--out"})
def evaluate(**options: Any) -> None:
    """Score a tagger against a treebank, and record it in MLflow.

    FOLDER is what `train --out` wrote or, with --submit, the id of the job that trained the tagger.
    """
    place, request = split_place(options)
    place.queue_or_run(EvaluationSettings, Client.evaluate_tagger, request)


@tagger.command()
@click.argument("tagger", metavar="FOLDER")
@click.argument("file")
@settings_options(TaggingSettings, skip={"tagger", "file"})
@place_options(without={"--wait", "--out", "--json", "--name", "--tag"})
def tag(**options: Any) -> None:
    """Print FILE as CoNLL-U, with a tagger's labels and its confidence in each.

    FOLDER is what `train --out` wrote or, with --submit, the id of the job that trained the tagger. FILE is
    CoNLL-U, or has one tokenised sentence on each line.
    """
    place, request = split_place(options)
    if place.submit:
        job = Client(place.url).tag(**request)
        outcome, tagged = job.wait(), job.artifact(TAGGED_FILE)
    else:
        settings, text = parse_settings(TaggingSettings, request), io.StringIO()
        with Working() as progress:
            from probing.tagger.tagging import tag_file  # noqa: PLC0415 (torch)

            outcome = tag_file(
                settings, text, Context(settings.device, place.allow_pickle, progress).open, progress
            )
        tagged = text.getvalue().encode()
    click.echo(tagged, nl=False)  # As bytes: CoNLL-U is UTF-8 whatever the terminal is.
    show(outcome)
