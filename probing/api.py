"""The library's functions: dimprobe from a script or a notebook."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas

from probing.checks.finding import Finding
from probing.data.new_text import spans_of_texts
from probing.data.tables.formats import Tables, tables_in_memory
from probing.edit.patching import patch_sites
from probing.encoders.naming import IN_MEMORY, anchored, as_typed
from probing.encoders.sae.files import sae_as_typed
from probing.errors import DimprobeError
from probing.outcomes import Outcome, Patched, Study, progress_bar
from probing.pipeline import find_all
from probing.probe.estimator import estimator_around
from probing.progress import Progress, no_progress
from probing.report.probe.drawing import draw_probe
from probing.report.result_folder import write_finding, write_outcome
from probing.report.stored import read_summary
from probing.report.study.files import write_study_files
from probing.resolve.loader import Loader, prepare_dataset
from probing.resolve.patch import resolve_patching
from probing.resolve.probe import open_model, resolve
from probing.resolve.result import FittedResult, Origin, load_results
from probing.resolve.study import run_study
from probing.schema.fields import (
    AnySettings,
    Input,
    Role,
    Settings,
    advising_on,
    as_json,
    parse_settings,
)
from probing.schema.patches import PatchSettings
from probing.schema.probe_request import MBERT, CorpusSettings, EmbeddingSettings, ProbeSettings
from probing.schema.results import ProbeOutcome
from probing.studies.request import StudySettings, load_study
from probing.vectors import Activations, read_activations

if TYPE_CHECKING:
    from probing.encoders.hf.borrowed import BorrowedModel

_DECIDE_THE_VECTORS = {
    *EmbeddingSettings.model_fields,
    *CorpusSettings.model_fields,
    "preset",
    "labels_from",
    "min_confidence",
}


def run(
    data: Any,
    *,
    model: Any = MBERT,
    tokenizer: Any = None,
    allow_pickle: bool = False,
    quiet: bool = False,
    **fields: Any,
) -> Outcome:
    """Probe a dataset in this process. Takes any field of a request.

    `data` is a path or a name, a DataFrame or a Hugging Face dataset, or a mapping from splits to those.
    `model` is a name, a path, or a Hugging Face model in memory, which then needs its `tokenizer`.
    """
    with progress_bar(quiet) as progress, advising_on(ProbeSettings):
        request, in_memory, tables = _request(
            ProbeSettings, "treebank", data, _named_or_borrowed(model, tokenizer), fields
        )
        loader = Loader(request.device, allow_pickle, progress)
        experiment, found = find_all(resolve(request, loader, in_memory, tables), progress)
    record = experiment.outcome(request, [finding.result for finding in found])
    fitted_on = in_memory and in_memory.fingerprint()

    def origin(progress: Progress) -> Origin:
        now = _named_or_borrowed(model, tokenizer) if in_memory else request.model
        if not isinstance(now, str) and now.fingerprint() != fitted_on:
            raise DimprobeError(
                f"{request.model} has changed since the probe was fitted. Probe it again.", field="model"
            )
        return Origin(request, now, replace(loader, progress=progress), dataset=tables)

    fitted = [
        FittedResult(
            **dict(finding.result),
            probe=estimator_around(
                finding.fit, finding.options.parameters, finding.result.values, finding.result.width
            ),
            kept=finding.basis,
            dense_direction=finding.direction,
        )
        for finding in found
    ]
    return Outcome(
        fitted, request, record.skipped, record.notes, partial(_write_probe, record, found), origin
    )


def activations(
    data: Any,
    *,
    model: Any = MBERT,
    tokenizer: Any = None,
    dimensions: Sequence[int | str] = (),
    allow_pickle: bool = False,
    quiet: bool = False,
    **fields: Any,
) -> Activations:
    """The vectors that `run` would probe, with the layers side by side. Takes the fields about data and the model.

    `data` may also be a list of texts. `dimensions` keeps only those, given by name or by number.
    """
    if idle := sorted(fields.keys() & ProbeSettings.model_fields.keys() - _DECIDE_THE_VECTORS):
        raise DimprobeError(f"{idle[0]} is for probing, and changes no vector. Leave it out.", field=idle[0])
    texts = spans_of_texts(data, "text") if isinstance(data, list | tuple | pandas.Series) else None
    if texts is not None and not len(texts):
        raise DimprobeError("There are no texts. Give at least one.", field="data")
    with progress_bar(quiet) as progress, advising_on(ProbeSettings):
        chosen = {"layers": "all" if "preset" in fields else "last", "joint": True} | fields
        request, in_memory, tables = _request(
            ProbeSettings,
            "treebank",
            IN_MEMORY if texts else data,
            _named_or_borrowed(model, tokenizer),
            chosen,
        )
        loader = Loader(request.device, allow_pickle, progress)
        encoder, sites, notes = open_model(request, loader, in_memory)
        read = texts or prepare_dataset(request, loader, encoder, tables).noting(*notes)
        given = [dimensions] if isinstance(dimensions, str | int) else as_json({"given": dimensions})["given"]
        encoder = encoder.reading(texts or read.spans)  # type: ignore[union-attr]
        return read_activations(read, encoder, sites(), given, progress)


def study(
    source: str | os.PathLike[str] | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    allow_pickle: bool = False,
    quiet: bool = False,
    **fields: Any,
) -> Study:
    """Probe many datasets with many models in this process, and compare them. Takes any field of a study.

    `source` is a TOML file or a named study, whose fields those given here beat. `datasets` may map names to
    data, which may then be in memory. `model` stands for `models` of one, and is given as it is to `run`.
    """
    in_memory: dict[str, Any] = {}
    if model is not None:
        if "models" in fields:
            raise DimprobeError("Give model or models, not both.", field="models")
        if not isinstance(model := _named_or_borrowed(model, tokenizer), str):
            in_memory[model.name] = model
        fields["models"] = [model if isinstance(model, str) else model.name]
    if isinstance(named := fields.get("datasets"), Mapping):
        fields["datasets"] = []
        for name, data in named.items():
            if not isinstance(data, str | os.PathLike):
                in_memory[f"{name}{IN_MEMORY}"], data = tables_in_memory(data), f"{name}{IN_MEMORY}"
            fields["datasets"].append({"name": name, "dataset": data})
    elif any(hasattr(each, "columns") or hasattr(each, "features") for each in named or ()):
        raise DimprobeError('Name the datasets that are in memory, as in {"en": frame, …}.', field="datasets")
    with progress_bar(quiet) as progress, advising_on(StudySettings):
        given = {field: _listed(StudySettings, field, value) for field, value in as_json(fields).items()}
        settings = load_study(os.fspath(source), given) if source else parse_settings(StudySettings, given)
        settings = settings.with_inputs(_anchored).located()
        outcome, members = run_study(settings, Loader(settings.device, allow_pickle, progress), in_memory)

    def write(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            for member, (record, found) in members.items():
                _write_probe(record, found, Path(scratch, str(member)))
            write_study_files(
                outcome,
                folder,
                lambda member, name: Path(scratch, str(member), name).read_bytes(),
                no_progress,
            )

    return Study.of(outcome, write)


def patch(
    pairs: Any,
    *,
    model: Any,
    tokenizer: Any = None,
    allow_pickle: bool = False,
    quiet: bool = False,
    **fields: Any,
) -> Patched:
    """Patch a language model on minimal pairs in this process. Takes any field of a patching request.

    `pairs` and `model` are given as `data` and `model` are to `run`.
    """
    with progress_bar(quiet) as progress, advising_on(PatchSettings):
        request, in_memory, tables = _request(
            PatchSettings, "pairs", pairs, _named_or_borrowed(model, tokenizer), fields
        )
        patching = resolve_patching(
            request, Loader(request.device, allow_pickle, progress), in_memory, tables
        )
        return Patched(**dict(patch_sites(patching, request, progress)))


def load(
    folder: str | os.PathLike[str],
    *,
    model: Any = None,
    tokenizer: Any = None,
    allow_pickle: bool = False,
    device: str = "auto",
) -> Outcome:
    """Read a probe's folder, from `Outcome.save`, `--out` or a job's artifacts, or one result's folder in it.

    `predict` and `cards` use the model that the results name, unless `model` says where it is now.
    """
    path = Path(folder).expanduser().absolute()
    results, summary = load_results(path), read_summary(path)

    def origin(progress: Progress) -> Origin:
        now = results[0].model if model is None else _named_or_borrowed(model, tokenizer)
        return Origin(settings, now, Loader(device, allow_pickle, progress), model is not None)

    def write(target: Path) -> None:
        if target.resolve().is_relative_to(path.resolve()):
            raise DimprobeError(f"These results were read from {path}. Choose a folder outside it.")
        shutil.copytree(path, target, dirs_exist_ok=True)

    settings, skipped, notes = (
        (summary.settings, summary.skipped, summary.notes) if summary else (None, {}, [])
    )
    return Outcome(results, settings, skipped, notes, write, origin)


def _write_probe(record: ProbeOutcome, found: Sequence[Finding], folder: Path) -> None:
    for finding in found:
        write_finding(finding, folder)
    write_outcome(record, folder)
    draw_probe(record, {finding.result.folder: finding.plots for finding in found}, folder)


def _anchored(named: Input) -> str:
    """A folder here is named so that it is not taken for a Hugging Face name."""
    anchors = {Role.MODEL_PATTERN: as_typed, Role.SAE: sae_as_typed}
    return anchors.get(named.role, str)(named.text)


def _request(
    kind: type[AnySettings], data_field: str, data: Any, model: "str | BorrowedModel", fields: dict[str, Any]
) -> "tuple[AnySettings, BorrowedModel | None, Tables | None]":
    """The request, and the model and the tables in memory, which it only names."""
    name, in_memory = (model, None) if isinstance(model, str) else (model.name, model)
    tables = None if isinstance(data, str | os.PathLike) else tables_in_memory(data)
    if tables and (extra := fields.keys() & {"dev_file", "test_file"}):
        raise DimprobeError('For splits in memory, give {"train": …, "test": …}.', field=min(extra))
    data = f"{type(data).__name__}{IN_MEMORY}" if tables else data
    given = as_json({**fields, data_field: data, "model": name})
    request = parse_settings(kind, {field: _listed(kind, field, value) for field, value in given.items()})
    return (
        request.with_inputs(_anchored),
        in_memory,
        tables,
    )


def _listed(kind: type[Settings], field: str, value: Any) -> Any:
    """One item stands for a list of it, as in `layers=4`. The words that `layers` takes stand alone."""
    takes_list = field in kind.model_fields and kind.model_fields[field].default == []
    is_item = isinstance(value, int) if field == "layers" else takes_list and isinstance(value, str | int)
    return [value] if is_item else value


def _named_or_borrowed(model: Any, tokenizer: Any) -> "str | BorrowedModel":
    if not isinstance(model, str | os.PathLike):
        from probing.encoders.hf.borrowed import BorrowedModel  # noqa: PLC0415

        return BorrowedModel(model, tokenizer)
    if tokenizer is not None:
        raise DimprobeError(
            f"{model} comes with its own tokenizer. Leave it out, or pass the model in memory too.",
            field="tokenizer",
        )
    return anchored(as_typed(os.fspath(model)))
