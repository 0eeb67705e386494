"""What `run`, `study`, `patch` and `load` return."""

import base64
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas
from matplotlib.figure import Figure
from tqdm import tqdm

from probing.data.dataset import Spans
from probing.data.new_text import spans_in_tables, spans_of_texts
from probing.data.sources import find_files
from probing.data.tables.formats import tables_in_memory
from probing.data.values import typed_values
from probing.edit.steering import Vectors, steer, steering
from probing.encoders.encoder import Encoder
from probing.encoders.hf.borrowed import networks_of
from probing.encoders.naming import IN_MEMORY, as_typed
from probing.errors import DimprobeError
from probing.prediction import predict
from probing.progress import Progress, in_words, no_progress
from probing.report.card_files import write_cards
from probing.report.card_view import card_rows, cards_view, title_of, views_in, views_of
from probing.report.figures.cards import MOST_DRAWN, cards_figure
from probing.report.figures.comparisons import comparison_figure
from probing.report.figures.patch import curves_figure, map_figure
from probing.report.figures.result import answer_figure
from probing.report.figures.style import as_png
from probing.report.html import cards_html
from probing.report.patch_report import write_patch_files
from probing.report.patch_view import patch_rows, patch_view
from probing.report.probe.view import probe_view
from probing.report.rows import prediction_rows, summary_rows, tidy_rows
from probing.report.steer.figure import steering_figure
from probing.report.steer.files import write_steering_files
from probing.report.steer.view import steer_rows, steer_view
from probing.report.study.view import study_view
from probing.report.view import View, Viewed, paragraphs
from probing.resolve.cards import stored_cards
from probing.resolve.dataset import dataset_of
from probing.resolve.loader import Loader
from probing.resolve.probe import card_corpus
from probing.resolve.result import FittedResult, Origin, choose_results
from probing.resolve.steer import resolve_sweep, result_to_steer, steerable_of
from probing.resolve.transfer import transfer_row, transfer_rows
from probing.schema.cards import Card, CardsSettings, ResultCards
from probing.schema.fields import Unit, advising_on, as_json, in_field_names, parse_settings
from probing.schema.patches import PatchOutcome
from probing.schema.probe_request import CorpusSettings, ProbeSettings
from probing.schema.steering import BlockSettings, SteerOutcome, SteerSettings
from probing.stats.aggregates import group_by, leading
from probing.studies.summary import StudyOutcome
from probing.wording import listing

_MOST_PICTURED_RESULTS = 6
_HOW_LABELLED = {"label_schema", "label_type", "attributes", "pos", "entities", "spans"}


@dataclass(frozen=True, repr=False, eq=False)
class Outcome(Viewed):
    """What `run` found, or `load` read back."""

    results: list[FittedResult]
    """One for each attribute and layer, or in a joint search for each attribute."""
    settings: ProbeSettings | None
    """The request, with its defaults. None where a folder does not hold it."""
    skipped: dict[str, int]
    notes: list[str]
    _write: Callable[[Path], object]
    _origin: Callable[[Progress], Origin]

    def to_dataframe(self) -> pandas.DataFrame:
        """One row per attribute, layer and step."""
        return pandas.DataFrame(tidy_rows(self.results))

    def summary(self) -> pandas.DataFrame:
        """One row per result, with the scores of its last step."""
        return pandas.DataFrame(summary_rows(self.results))

    def plot(self) -> Figure:
        """The leading score against the number of dimensions: a panel per attribute, a line per layer."""
        return comparison_figure(self.results)

    def predict(
        self,
        texts: Any,
        *,
        attributes: Sequence[str] = (),
        layers: int | Sequence[int] = (),
        quiet: bool = True,
        typed: bool = False,
    ) -> pandas.DataFrame:
        """One row per result and example: a word, a span or a whole text, as in the data that was probed.

        `texts` is a table in memory, or strings, or lists of words, or for spans `(text, start, end)`.
        Values are strings, unless `typed` turns labels that were numbers or truth values back into those.
        """
        attributes = [attributes] if isinstance(attributes, str) else attributes
        results = choose_results(
            self.results, attributes, [layers] if isinstance(layers, int | np.integer) else layers
        )
        spans = _spans(texts, results[0].unit, results[0].text_column)
        with progress_bar(quiet) as progress:
            encoder, doubts = self._open_encoder(progress)
            predictions, notes = predict(results, encoder, spans, progress)
        for note in (*doubts, *notes):
            warnings.warn(note, stacklevel=2)
        rows = prediction_rows(predictions, results[0].unit)
        if typed:
            own = {result.attribute: typed_values(result.values) for result in results}
            rows = [row | {"value": own[row["attribute"]].get(row["value"], row["value"])} for row in rows]
        return pandas.DataFrame(rows)

    def steer(self, prompts: Any, *, loss_text: Any = None, quiet: bool = False, **fields: Any) -> "Steered":
        """Generate from the prompts with the selected dimensions moved `toward` a value, beside controls.

        Takes any field of a steering request but those that name the result, its model and its device. `prompts`
        and `loss_text` are each a file, a table in memory, or a list of texts or of conversations.
        """
        if idle := sorted(fields.keys() & {"result", "model", "device"}):
            raise DimprobeError(
                f"{idle[0]} is that of these results. Give it to `load` or `run`.", field=idle[0]
            )
        given = {"prompts": prompts} | ({} if loss_text is None else {"loss_text": loss_text})
        files = {
            name: each if isinstance(each, str | os.PathLike) else IN_MEMORY.strip()
            for name, each in given.items()
        }
        named = as_json({"result": IN_MEMORY.strip(), **fields, **files})
        if isinstance(named.get("strengths"), int | float):
            named["strengths"] = [named["strengths"]]
        with progress_bar(quiet) as progress, advising_on(SteerSettings):
            request = parse_settings(SteerSettings, named)
            request = request.model_copy(update={"judge": request.judge and as_typed(request.judge)})
            texts = {
                name: _texts(each, request.text_column)
                for name, each in given.items()
                if files[name] is not each
            }
            result = result_to_steer(self.results, request)
            encoder, doubts = self._open_encoder(progress)
            steerable = steerable_of(result, encoder, request)
            sweep = resolve_sweep(
                steerable, request, Loader(steerable.encoder.device, progress=progress), doubts, **texts
            )
            return Steered.of(*steer(sweep, request, progress))

    @contextmanager
    def steering(self, model: Any, **fields: Any) -> Iterator[None]:
        """Within the block, this model in memory is steered on every pass, at every position but the first.

        Takes `toward` or `erase`, `strength`, and `attribute` and `layer` to choose a result.
        """
        with advising_on(BlockSettings):
            request = parse_settings(BlockSettings, as_json(fields))
            result = result_to_steer(self.results, request)
            steerable = steerable_of(result, self._open_encoder(no_progress)[0], request)
            block = steering(steerable, request.strength, *networks_of(model))
        with block:
            yield

    def transfer(self, data: Any, *, quiet: bool = True, **fields: Any) -> pandas.DataFrame:
        """Each probe's scores, unchanged, on a second labelled dataset, below those on its own.

        `data` is given as it is to `run`, and `fields` are those of a request that say how to read it.
        """
        tables = None if isinstance(data, str | os.PathLike) else tables_in_memory(data)
        name = f"{type(data).__name__}{IN_MEMORY}" if tables else os.fspath(data)
        inherited = self.settings.model_dump(include=_HOW_LABELLED, by_alias=True) if self.settings else {}
        request = parse_settings(CorpusSettings, inherited | as_json(fields) | {"dataset": name})
        results = choose_results(self.results, request.attributes, ())
        with progress_bar(quiet) as progress:
            files = {} if tables else find_files(name, request.dev_file, request.test_file, progress)
            dataset = dataset_of(request, files, tables, progress)
            encoder, doubts = self._open_encoder(progress)
            moved = list(transfer_rows(results, encoder, dataset, progress))
        for note in (*doubts, *dataset.warnings):
            warnings.warn(note, stacklevel=2)
        own = [transfer_row(each, each.dataset, each.scored, each.curves, each.intervals) for each in results]
        return pandas.DataFrame(own + moved)

    def cards(
        self,
        texts: Any = None,
        *,
        attributes: Sequence[str] = (),
        layers: Sequence[int] = (),
        dataset: Any = None,
        quiet: bool = False,
    ) -> "Cards":
        """What each result's first 20 dimensions do. Cards that the run did not make are made now.

        `texts` is other text to show them on: a file, a table in memory, or a list. `dataset` is the data that was
        probed, if it was in memory when the results were saved, or has moved.
        """
        results = choose_results(
            self.results, [attributes] if isinstance(attributes, str) else attributes, layers
        )
        with progress_bar(quiet) as progress, advising_on(CardsSettings):
            origin, column = self._origin(progress), results[0].text_column
            if isinstance(texts, str | os.PathLike):
                corpus = card_corpus(os.fspath(texts), column)
            else:
                corpus = None if texts is None else _spans(texts, "text", column)
            if dataset is not None:
                is_named = isinstance(dataset, str | os.PathLike)
                origin = replace(
                    origin, dataset=os.fspath(dataset) if is_named else tables_in_memory(dataset)
                )
            return Cards(*stored_cards(results, origin, corpus))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write what `dimprobe run --out` does: results, probes, figures and report.html."""
        return _saved(self._write, folder)

    def _open_encoder(self, progress: Progress) -> tuple[Encoder, list[str]]:
        return self._origin(progress).encoder(self.results[0])

    def _view(self) -> View:
        unit = self.results[0].unit if self.results else "example"
        notes = [in_field_names(note, ProbeSettings) for note in self.notes]
        return probe_view(self.results, self.settings, self.skipped, notes, unit)

    def _pictures(self) -> list[str]:
        groups = list(group_by(self.results, lambda result: result.attribute).values())[
            :_MOST_PICTURED_RESULTS
        ]
        figure = [_image(answer_figure([result for group in groups for result in group]))] if groups else []
        return figure + [
            paragraphs([f"{best.attribute}, {best.place}"]) + cards_html(views_of(best), opened=1)
            for best in map(leading, groups)
            if best.cards
        ]


class Cards(list[Card]):
    """What `Outcome.cards` found: every result's cards in turn."""

    def __init__(self, results: list[ResultCards], notes: list[str]) -> None:
        super().__init__(card for result in results for card in result.cards)
        self.results, self.notes = results, notes

    def to_dataframe(self) -> pandas.DataFrame:
        """One row per card, without its texts."""
        return pandas.DataFrame(card_rows(self.results))

    def plot(self, *names: str) -> Figure:
        """For print: the named cards, or the first three."""
        views = [view for result in self.results for view in views_in(result)]
        by_name = {view.card.name: view for view in reversed(views)}
        if unknown := [name for name in names if name not in by_name]:
            raise DimprobeError(
                f"{unknown[0]} has no card. Choose among {listing([c.name for c in self], 20)}."
            )
        return cards_figure([by_name[name] for name in names] or views[:MOST_DRAWN])

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write what `dimprobe cards --out` does: report.html, cards.csv and the figures."""
        return _saved(partial(write_cards, self.results, self.notes, {}), folder)

    def __repr__(self) -> str:
        return str(cards_view(self.results, self.notes))

    def _repr_html_(self) -> str:
        sections = (
            paragraphs([title_of(each)]) + cards_html(views_in(each), MOST_DRAWN) for each in self.results
        )
        return "".join(sections) + paragraphs(self.notes)


class Study(Viewed, StudyOutcome):
    """What `study` found."""

    _write: Callable[[Path], object]

    @classmethod
    def of(cls, outcome: StudyOutcome, write: Callable[[Path], object]) -> Self:
        study = cls(**dict(outcome))
        study._write = write
        return study

    def to_dataframe(self) -> pandas.DataFrame:
        """One row per result and step."""
        return pandas.DataFrame(tidy_rows(self.results))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write what `dimprobe study --out` does: tables, figures and report.html."""
        return _saved(self._write, folder)

    def _view(self) -> View:
        return study_view(self)


class Patched(Viewed, PatchOutcome):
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

    def _view(self) -> View:
        return patch_view(self)

    def _pictures(self) -> list[str]:
        return [_image(self.plot())]


class Steered(Viewed, SteerOutcome):
    """What `Outcome.steer` found."""

    _vectors: Vectors

    @classmethod
    def of(cls, outcome: SteerOutcome, vectors: Vectors) -> Self:
        steered = cls(**dict(outcome))
        steered._vectors = vectors
        return steered

    def to_dataframe(self) -> pandas.DataFrame:
        """One row per method, strength and generation."""
        return pandas.DataFrame(steer_rows(self))

    def plot(self) -> Figure:
        """The judged effect against the rise in loss."""
        return steering_figure(self)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write what `dimprobe steer --out` does: the generations, the vectors, the figure and report.html."""
        return _saved(partial(write_steering_files, self, self._vectors), folder)

    def _view(self) -> View:
        return steer_view(self)

    def _pictures(self) -> list[str]:
        return [_image(self.plot())]


def _texts(given: Any, column: str | None) -> list[str]:
    if hasattr(given, "columns") or hasattr(given, "features"):
        return spans_in_tables(tables_in_memory(given), "text", column, "prompt").texts()
    return spans_of_texts(given, "text").texts()


def _spans(texts: Any, unit: Unit, column: str | None) -> Spans:
    if hasattr(texts, "columns") or hasattr(texts, "features"):
        return spans_in_tables(tables_in_memory(texts), unit, usual=column)
    return spans_of_texts([texts] if isinstance(texts, str) else texts, unit)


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


@contextmanager
def progress_bar(quiet: bool) -> Iterator[Progress]:
    with tqdm(
        desc="starting", disable=quiet, leave=False, bar_format="{desc}: {percentage:.0f}%|{bar}|"
    ) as bar:

        def advance(stage: str, done: int, total: int) -> None:
            bar.desc, bar.total = in_words(stage), total or 1
            bar.update(done - bar.n)

        yield advance
