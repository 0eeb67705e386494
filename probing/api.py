"""`run`, `patch` and `load`: dimprobe from a script or a notebook."""

import base64
import html
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas
from matplotlib.figure import Figure
from tqdm import tqdm

from probing.data.new_text import spans_in_tables, spans_of_texts
from probing.data.tables.formats import Tables, tables_in_memory
from probing.encoders.encoder import Encoder
from probing.encoders.naming import IN_MEMORY, anchored, as_typed
from probing.encoders.sae.sae_files import sae_as_typed
from probing.errors import DimprobeError
from probing.patch_resolving import resolve_patching
from probing.patching import patch_sites
from probing.pipeline import embed, findings
from probing.prediction import FittedResult, choose_results, load_results, predict, probed_encoder
from probing.preparation import Loader
from probing.progress import Progress, in_words
from probing.report.figures.comparisons import comparison_figure
from probing.report.figures.patch_figures import curves_figure, map_figure
from probing.report.figures.style import as_png
from probing.report.patch_report import write_patch_files
from probing.report.result_folder import probe_of, write_finding, write_outcome
from probing.report.rows import patch_rows, prediction_rows, summary_rows, tidy_rows
from probing.report.stored import read_summary
from probing.resolving import resolve
from probing.schema.fields import AnySettings, Role, Settings, as_json, in_field_names, parse_settings
from probing.schema.patches import PatchOutcome, PatchSettings
from probing.schema.probe_request import MBERT, ProbeSettings

if TYPE_CHECKING:
    from probing.encoders.hf.borrowed import BorrowedModel

_SHOWN = [
    "attribute",
    "layer",
    "values",
    "steps",
    "nmi",
    "nmi_low",
    "nmi_high",
    "accuracy",
    "majority_accuracy",
    "first_dimensions",
]


@dataclass(frozen=True, repr=False, eq=False)
class Outcome:
    """What `run` found, or `load` read back."""

    results: list[FittedResult]
    """One for each attribute and layer."""
    settings: ProbeSettings | None
    """The request, with its defaults. None where a folder does not hold it."""
    skipped: dict[str, int]
    notes: list[str]
    _write: Callable[[Path], object]
    _open_encoder: Callable[[Progress], tuple[Encoder, list[str]]]

    def to_dataframe(self) -> pandas.DataFrame:
        """One row per attribute, layer and step."""
        return pandas.DataFrame(tidy_rows(self.results))

    def summary(self) -> pandas.DataFrame:
        """One row per result, with the scores of its last step."""
        return pandas.DataFrame(summary_rows(self.results))

    def plot(self) -> Figure:
        """NMI and its interval against the number of dimensions: a panel per attribute, a line per layer."""
        return comparison_figure(self.results)

    def predict(
        self,
        texts: Any,
        *,
        attributes: Sequence[str] = (),
        layers: Sequence[int] = (),
        quiet: bool = True,
    ) -> pandas.DataFrame:
        """One row per result and example: a word, a span or a whole text, as in the data that was probed.

        `texts` is a table in memory, or strings, or lists of words, or for spans `(text, start, end)`.
        """
        results = choose_results(
            self.results, [attributes] if isinstance(attributes, str) else attributes, layers
        )
        if hasattr(texts, "columns") or hasattr(texts, "features"):
            spans = spans_in_tables(tables_in_memory(texts), results[0].unit, usual=results[0].text_column)
        else:
            spans = spans_of_texts([texts] if isinstance(texts, str) else texts, results[0].unit)
        with _progress_bar(quiet) as progress:
            encoder, doubts = self._open_encoder(progress)
            predictions, notes = predict(results, encoder, spans, progress)
        for note in (*doubts, *notes):
            warnings.warn(note, stacklevel=2)
        return pandas.DataFrame(prediction_rows(predictions))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write what `dimprobe run --out` does: results, probes, figures and report.html."""
        return _saved(self._write, folder)

    def __repr__(self) -> str:
        table = [self._table().to_string(index=False, float_format="%.3f")] if self.results else []
        return "\n".join([*table, *self._remarks()])

    def _repr_html_(self) -> str:
        parts = [f"<p>{html.escape(remark)}</p>" for remark in self._remarks()]
        if self.results:
            parts[:0] = [
                self._table().to_html(index=False, float_format="%.3f", border=0),
                _image(self.plot()),
            ]
        return "\n".join(parts)

    def _table(self) -> pandas.DataFrame:
        first = [" ".join(result.names[:3]) for result in self.results]
        return self.summary().assign(first_dimensions=first)[_SHOWN].rename(columns={"steps": "k"})

    def _remarks(self) -> list[str]:
        return [
            *(
                []
                if self.results
                else ["None of the attributes asked for is eligible, so there are no results."]
            ),
            *(f"Left out ({reason}): {count:,}" for reason, count in self.skipped.items()),
            *(in_field_names(note, ProbeSettings) for note in self.notes),
            *(
                f"Warning ({each.attribute}, layer {each.layer}): {text}"
                for each in self.results
                for text in each.warnings
            ),
        ]


class Patched(PatchOutcome):
    """What `patch` found."""

    def to_dataframe(self) -> pandas.DataFrame:
        """One row per layer, ranking and step."""
        return pandas.DataFrame(patch_rows(self))

    def plot(self) -> Figure:
        """The curves of one layer, or the map of several."""
        return map_figure(self) if self.example else curves_figure(self, self.results[0])

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write what `dimprobe patch --out` does: the curves, figures and report.html."""
        return _saved(partial(write_patch_files, self), folder)

    def __repr__(self) -> str:
        return "\n".join([self._table().to_string(index=False, float_format="%.3f"), *self._remarks()])

    __str__ = __repr__

    def _repr_html_(self) -> str:
        table = self._table().to_html(index=False, float_format="%.3f", border=0)
        return "\n".join(
            [table, _image(self.plot()), *(f"<p>{html.escape(remark)}</p>" for remark in self._remarks())]
        )

    def _table(self) -> pandas.DataFrame:
        last = self.to_dataframe().groupby(["layer", "ranking"], sort=False).tail(1)
        return last[["layer", "ranking", "step", "nmi", "recovery", "flipped"]].rename(columns={"step": "k"})

    def _remarks(self) -> list[str]:
        return [
            f"The unchanged model gets {self.results[0].wrong:,} of {self.results[0].pairs:,} test pairs wrong.",
            *(f"Left out ({reason}): {count:,}" for reason, count in self.skipped.items()),
            *self.notes,
            *(f"Warning (layer {each.layer}): {text}" for each in self.results for text in each.warnings),
        ]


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
    with _progress_bar(quiet) as progress, _advising_on(ProbeSettings):
        request, in_memory, tables = _request(
            ProbeSettings, "treebank", data, _named_or_borrowed(model, tokenizer), fields
        )
        loader = Loader(request.device, allow_pickle, progress)
        experiment, vectors = embed(resolve(request, loader, in_memory, tables), progress)
        found = list(findings(experiment, vectors, progress))
    record = experiment.outcome(request, [finding.result for finding in found])
    fitted_on = in_memory and in_memory.fingerprint()

    def write(folder: Path) -> None:
        for finding in found:
            write_finding(finding, folder)
        write_outcome(record, folder)

    def open_encoder(progress: Progress) -> tuple[Encoder, list[str]]:
        now = _named_or_borrowed(model, tokenizer) if in_memory else request.model
        if not isinstance(now, str) and now.fingerprint() != fitted_on:
            raise DimprobeError(
                f"{request.model} has changed since the probe was fitted. Probe it again.", field="model"
            )
        return probed_encoder(record.results[0], replace(loader, progress=progress), now, substitute=False)

    fitted = [FittedResult(**dict(finding.result), probe=probe_of(finding)) for finding in found]
    return Outcome(fitted, request, record.skipped, record.notes, write, open_encoder)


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
    with _progress_bar(quiet) as progress, _advising_on(PatchSettings):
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

    `predict` uses the model that the results name, unless `model` says where it is now.
    """
    path = Path(folder).expanduser().absolute()
    results, summary = load_results(path), read_summary(path)

    def open_encoder(progress: Progress) -> tuple[Encoder, list[str]]:
        now = results[0].model if model is None else _named_or_borrowed(model, tokenizer)
        return probed_encoder(
            results[0], Loader(device, allow_pickle, progress), now, substitute=model is not None
        )

    def write(target: Path) -> None:
        if target.resolve().is_relative_to(path.resolve()):
            raise DimprobeError(f"These results were read from {path}. Choose a folder outside it.")
        shutil.copytree(path, target, dirs_exist_ok=True)

    settings, skipped, notes = (
        (summary.settings, summary.skipped, summary.notes) if summary else (None, {}, [])
    )
    return Outcome(results, settings, skipped, notes, write, open_encoder)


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
        request.with_inputs(lambda named: sae_as_typed(named.text) if named.role is Role.SAE else named.text),
        in_memory,
        tables,
    )


def _listed(kind: type[Settings], field: str, value: Any) -> Any:
    """One item stands for a list of it, as in `layers=4`. The words that `layers` takes stand alone."""
    takes_list = field in kind.model_fields and kind.model_fields[field].default == []
    is_item = isinstance(value, int) if field == "layers" else takes_list and isinstance(value, str | int)
    return [value] if is_item else value


def _saved(write: Callable[[Path], object], folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser()
    try:
        write(path)
    except OSError as error:
        raise DimprobeError(
            f"Cannot write to {path}: {error.strerror or error}. Choose another folder."
        ) from None
    return path


def _image(figure: Figure) -> str:
    picture = base64.b64encode(as_png(figure)).decode()
    return f'<img alt="A figure of the results" src="data:image/png;base64,{picture}">'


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


@contextmanager
def _advising_on(kind: type[Settings]) -> Iterator[None]:
    try:
        yield
    except DimprobeError as error:
        error.args = (in_field_names(str(error), kind),)
        raise


@contextmanager
def _progress_bar(quiet: bool) -> Iterator[Progress]:
    with tqdm(
        desc="starting", disable=quiet, leave=False, bar_format="{desc}: {percentage:.0f}%|{bar}|"
    ) as bar:

        def advance(stage: str, done: int, total: int) -> None:
            bar.desc, bar.total = in_words(stage), total or 1
            bar.update(done - bar.n)

        yield advance
