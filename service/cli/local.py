"""`inspect` and `run`, which need no service, and the part of them that other commands share."""

import os
import shutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from probing.encoders.naming import anchored, refuse_unknown_file
from probing.progress import Progress
from probing.schema.fields import Settings, parse_settings
from probing.schema.probe_request import CorpusSettings, ProbeSettings
from service.cli.options import given, json_option, out_option, pickle_option, settings_options
from service.cli.tables import print_inspection, print_probe
from service.terminal import print_json, remark, working
from tasks.config import Config

_DECIDE_THE_WORDS = {
    "preset",
    "model",
    "revision",
    "long_sentences",
    "labels_from",
    "min_confidence",
    "schema",
}
_NOT_FOR_INSPECTION = {
    "treebank",
    "missing_attributes",
    *(ProbeSettings.model_fields.keys() - CorpusSettings.model_fields.keys() - _DECIDE_THE_WORDS),
}


@click.command()
@click.argument("treebank")
@settings_options(ProbeSettings, skip=_NOT_FOR_INSPECTION)
@json_option
def inspect(as_json: bool, **options: Any) -> None:
    """Show what a treebank offers to probe, and what it does not.

    TREEBANK is a folder, one file, a UD name (UD_Turkish-IMST, UD_Turkish-IMST@2.1), an upload's id, or
    'sample'. The model matters only where long sentences are dropped.
    """
    settings = _with_uploads_found(_probe_settings(options))
    with working() as progress:
        from probing.data.inspection import inspect_corpus
        from probing.preparation import prepare_corpus

        inspection = inspect_corpus(prepare_corpus(settings, progress), settings)
    (print_json if as_json else print_inspection)(inspection)


@click.command()
@click.argument("treebank")
@settings_options(ProbeSettings, skip={"treebank"})
@pickle_option
@out_option
@json_option
def run(allow_pickle: bool, out: Path | None, as_json: bool, **options: Any) -> None:
    """Probe a treebank in this process, and record it in MLflow.

    TREEBANK is a folder, one file, a UD name (UD_Turkish-IMST, UD_Turkish-IMST@2.1), an upload's id, or
    'sample'.
    """
    show = print_json if as_json else print_probe
    run_here("probe", _probe_settings(options), show, out=out, allow_pickle=allow_pickle)


def run_here(
    kind: str,
    settings: Settings,
    show: Callable[[Any], None],
    *,
    out: Path | None,
    allow_pickle: bool = False,
    fresh: bool = False,
) -> Any:
    """Run a job of any kind without the queue, show its outcome and return it."""
    config = Config.from_environment()
    if out:
        out.mkdir(parents=True, exist_ok=True)  # To fail before the work, not after it.
    with working() as progress:
        from tasks.local import run_locally

        done = run_locally(
            config, kind, settings, _numbering_members(progress), allow_pickle=allow_pickle, fresh=fresh
        )
    show(done.outcome)
    folder = shutil.copytree(done.folder, out, dirs_exist_ok=True) if out else done.folder
    remark(f"\nFiles: {folder}")
    if done.job.tracking_error:
        remark(f"Warning: not in MLflow yet; the next run will add it. {done.job.tracking_error}")
    else:
        remark(
            f"MLflow: {done.job.mlflow_link(config.mlflow_url) or f'run {done.job.run_id}, shown by `dimprobe serve`'}"
        )
    return done.outcome


def _numbering_members(progress: Progress) -> Progress:
    """A study reports its members as a stage between theirs. Show both at once."""
    prefix = ""

    def report(stage: str, done: int, total: int) -> None:
        nonlocal prefix
        if stage == "members":
            prefix = f"probe {done + 1} of {total}: " if done < total else ""
        else:
            progress(prefix + stage, done, total)

    return report


def _probe_settings(options: dict[str, Any]) -> ProbeSettings:
    settings = parse_settings(ProbeSettings, given(options))
    return settings.model_copy(update={"model": anchored_model(settings.model)})


def anchored_model(model: str) -> str:
    """As typed, unless it is a folder here, which would otherwise be taken for a Hugging Face name."""
    if os.path.isfile(model):  # noqa: PTH113 (never raises)
        refuse_unknown_file(model)
    return anchored(model) if os.path.isdir(model) else model  # noqa: PTH112 (never raises)


def _with_uploads_found(settings: ProbeSettings) -> ProbeSettings:
    from tasks.uploads import is_upload_id

    named = settings.model_dump(include={"treebank", "dev_file", "test_file"}, exclude_none=True)
    uploads = {field: text for field, text in named.items() if is_upload_id(text)}
    if not uploads:
        return settings
    from tasks.backend import Backend

    with closing(Backend(Config.from_environment())) as backend:
        return settings.model_copy(
            update={field: str(backend.uploads.path(text)) for field, text in uploads.items()}
        )
