"""The commands that do the work, here or through the API."""

import io
from pathlib import Path
from typing import Any

import click

from probing.errors import DimprobeError
from probing.io.disk import home_folder
from probing.operations.context import Context, with_folders_anchored
from probing.operations.inputs import inspect_request
from probing.outcomes.answer import check_table_file
from probing.schema.ablation import AblateSettings
from probing.schema.answers import AnswerSettings
from probing.schema.applications import ApplySettings, TransferSettings
from probing.schema.cards import CardsSettings
from probing.schema.edits import PatchSettings, SteerSettings
from probing.schema.fields import Input, Role, parse_settings
from probing.schema.monitoring import MonitorSettings
from probing.schema.probe_request import CorpusSettings, ProbeSettings
from probing.schema.tagger_jobs import TAGGED_FILE, EvaluationSettings, TaggerSettings, TaggingSettings
from probing.studies.plan import plan_study
from probing.studies.request import load_study
from probing.tagger.card import CARD_FILE
from service.cli.options import Abridged, Sectioned, given, json_option, place_options, settings_options
from service.cli.place import show, split_place
from service.client.client import Client
from service.terminal import Working, remark
from tasks.storage.inputs import UploadStore, is_upload_id

_DECIDE_THE_WORDS = {
    "preset",
    "model",
    "revision",
    "long_sentences",
    "chat",
    "tokens",
    "special_tokens",
    "pooling",
    "labels_from",
    "min_confidence",
    "schema",
}
_NOT_FOR_INSPECTION = {
    "dataset",
    "missing_attributes",
    *(ProbeSettings.model_fields.keys() - CorpusSettings.model_fields.keys() - _DECIDE_THE_WORDS),
}


@click.command()
@click.argument("dataset", metavar="DATASET")
@settings_options(ProbeSettings, skip=_NOT_FOR_INSPECTION)
@json_option
def inspect(as_json: bool, **options: Any) -> None:
    """Show what a dataset offers to probe, and what it does not.

    DATASET is a folder, one file (CoNLL-U, CoNLL columns, CSV, TSV, JSON Lines, Parquet or xlsx), a UD name
    (UD_Turkish-IMST, UD_Turkish-IMST@2.1), hf:OWNER/NAME, an upload's id, or 'sample'.
    With --model, it also shows the first example's sub-tokens, and marks those that are pooled.
    """
    settings = with_folders_anchored(parse_settings(ProbeSettings, given(options))).with_inputs(_find_upload)
    with Working() as progress:
        inspection = inspect_request(settings, Context(progress=progress))
    show(inspection, as_json)


@click.command(cls=Abridged)
@click.argument("dataset", metavar="DATASET")
@settings_options(ProbeSettings, skip={"dataset"})
@place_options(without={"--submit", "--wait", "--url"})
def run(**options: Any) -> None:
    """Find the neurons that encode a dataset's labels, in this process, and record them in MLflow.

    DATASET is a folder, one file (CoNLL-U, CoNLL columns, CSV, TSV, JSON Lines, Parquet or xlsx), a UD name
    (UD_Turkish-IMST, UD_Turkish-IMST@2.1), hf:OWNER/NAME, an upload's id, or 'sample'.
    """
    place, request = split_place(options)
    place.run_here(parse_settings(ProbeSettings, request))


@click.command()
@click.argument("result")
@click.argument("file")
@settings_options(ApplySettings, skip={"result", "file"})
@place_options(without={"--wait", "--out"})
def apply(**options: Any) -> None:
    """Print, as CSV, what a stored probe predicts for each word, span or text of FILE.

    RESULT is a probe's job id, or the folder of its files. FILE is CoNLL-U or a table, or has one text on each line.
    """
    place, request = split_place(options)
    if place.submit:
        show(Client(place.url).apply(**request).wait(), place.as_json)
    else:
        place.run_here(parse_settings(ApplySettings, request))


@click.command()
@click.argument("result", required=False)
@settings_options(CardsSettings, skip={"result"})
@place_options()
def cards(**options: Any) -> None:
    """Show what a stored probe's dimensions, or any that you name, respond to, and the vocabulary that they promote.

    RESULT is a probe's job id, or the folder of its files. Without one, give --model and each --dimension.
    """
    place, request = split_place(options)
    place.queue_or_run(CardsSettings, Client.cards, request)


@click.command(cls=Sectioned)
@click.argument("dataset", metavar="DATASET")
@settings_options(AblateSettings, skip={"dataset", "missing_attributes", "vectors_type", "drop_as_mbert"})
@place_options()
def ablate(**options: Any) -> None:
    """Find the neurons that a model relies on for each value of a label, and ablate them.

    DATASET is whatever `run` takes. With --dimension it may also be texts without labels, one on each line.
    """
    place, request = split_place(options)
    place.queue_or_run(AblateSettings, Client.ablate, request)


@click.command()
@click.argument("pairs")
@settings_options(PatchSettings, skip={"pairs"})
@place_options()
def patch(**options: Any) -> None:
    """Patch a model's dimensions on minimal pairs, and see whether its answers follow.

    PAIRS is JSON Lines or a table, or a folder with a train and a test file. Its columns are prefix, other_prefix,
    answer and other_answer, for interchange; or, for mean ablation, the same without other_prefix, or good and bad.
    """
    place, request = split_place(options)
    place.queue_or_run(PatchSettings, Client.patch, request)


@click.command(cls=Sectioned)
@click.argument("result")
@click.argument("prompts")
@settings_options(SteerSettings, skip={"result", "prompts"})
@place_options()
def steer(**options: Any) -> None:
    """Steer a probe's model toward a value by the neurons with most effect, beside controls.

    RESULT is a probe's job id, or the folder of its files. PROMPTS has one prompt on each line, or is a table.
    """
    place, request = split_place(options)
    place.queue_or_run(SteerSettings, Client.steer, request)


@click.command()
@click.argument("result")
@click.argument("texts")
@settings_options(MonitorSettings, skip={"result", "texts"})
@place_options()
def monitor(**options: Any) -> None:
    """Flag the texts in which a probe's value occurs anywhere, at a set rate of false alarms.

    RESULT is a probe's job id, or the folder of its files. TEXTS has one on each line, or is a table.
    """
    place, request = split_place(options)
    place.queue_or_run(MonitorSettings, Client.monitor, request)


@click.command()
@click.argument("result")
@click.argument("dataset", metavar="DATASET")
@settings_options(
    TransferSettings, skip={"result", "dataset", "missing_attributes", "min_types", "min_examples"}
)
@place_options()
def transfer(**options: Any) -> None:
    """Score a stored probe, unchanged, on a second labelled dataset, beside both baselines.

    RESULT is a probe's job id, or the folder of its files. DATASET is whatever `run` takes.
    """
    place, request = split_place(options)
    place.queue_or_run(TransferSettings, Client.transfer, request)


@click.command()
@click.argument("questions")
@settings_options(AnswerSettings, skip={"questions"})
@click.option(
    "--out",
    "table",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the labelled table here, as .csv or .jsonl.",
)
@place_options(without={"--wait", "--out"})
def answer(table: Path, **options: Any) -> None:
    """Put questions to a model, and write a table that labels each by its answer, for `run` to read.

    QUESTIONS is a table, or with --judge may have one question on each line.
    """
    place, request = split_place(options)
    check_table_file(table)
    if place.submit:
        show(outcome := Client(place.url).answer(**request).wait(), place.as_json)
    else:
        outcome = place.run_here(parse_settings(AnswerSettings, request))
    remark(f"Table: {outcome.save_table(table)}")


@click.command()
@click.argument("source", metavar="FILE.toml")
@click.option("--ud-folder", help="Read UD names from this folder, and skip those that it lacks.")
@click.option("--dry-run", is_flag=True, help="List the work and the downloads, and do neither.")
@click.option("--fresh", is_flag=True, help="Run every probe again instead of resuming.")
@place_options()
def study(source: str, dry_run: bool, fresh: bool, **options: Any) -> None:
    """Probe many datasets with many models, and compare them.

    Give a TOML file, or 'paper' for the paper's whole experiment. Running a study again does only what it
    left undone.
    """
    place, overrides = split_place(options)
    place.refuse_with_submit("--fresh", fresh)
    if dry_run:
        overrides.pop("tags", None)
        show(plan_study(with_folders_anchored(load_study(source, overrides))), place.as_json)
    elif place.submit:
        place.queue(lambda client: client.study(source, **overrides))
    elif failed := place.run_here(load_study(source, overrides), fresh=fresh).summary.failed:
        remark(f"Warning: {len(failed)} of the probes failed. The same command tries them again.")


def _find_upload(named: Input) -> str:
    is_uploaded_data = named.role in (Role.DATASET, Role.FILE) and is_upload_id(named.text)
    return str(UploadStore(home_folder()).path(named.text)) if is_uploaded_data else named.text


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
