"""What every kind of outcome can do."""

import os
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import PrivateAttr, computed_field

from probing.errors import DimprobeError
from probing.io.output import deliver
from probing.report.rows import Row, to_dataframe
from probing.report.view import View
from probing.schema.fields import Record, Settings, in_field_names

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

Metrics = dict[tuple[str, ...], float | Sequence[float] | Mapping[int, float] | None]
"""Metrics by the parts of their names.

Each is a number, a curve with steps from 1, or a mapping from steps. None is skipped.
"""


class Outcome(Record):
    """Everything that one request found. It prints as its view, in a terminal or a notebook."""

    settings: Settings
    """The request, with every default filled in."""
    notes: list[str] = []
    run_id: str | None = None
    """The MLflow run."""

    # For an outcome that was loaded or fetched, a function that returns the folder of its files.
    _stored_files: Callable[[], Path] | None = PrivateAttr(None)

    @abstractmethod
    def view(self) -> View:
        """The verdict, the tables and the notes."""

    @abstractmethod
    def rows(self) -> list[Row]:
        """The tidy table behind `to_dataframe` and the API's CSV."""

    @abstractmethod
    def write(self, folder: Path) -> None:
        """Write its files into an existing folder. `save` is for users."""

    def figures(self) -> "dict[str, Figure]":
        """Its figures, by the names of their files. The first is the main one."""
        return {}

    def metrics(self) -> Metrics:
        """What its MLflow run records."""
        return {}

    def tags(self) -> dict[str, Any]:
        return {}

    def data_used(self) -> dict[str, str]:
        """The hash of each dataset that it read, by name."""
        return {}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> str:
        """The answer, in a sentence or a few."""
        return " ".join(self.view().verdict)

    def to_dataframe(self) -> "pandas.DataFrame":
        """Its rows, as in its CSV."""
        return to_dataframe(self.rows())

    def plot(self) -> "Figure":
        """Its main figure."""
        if not (figures := self.figures()):
            raise DimprobeError("This outcome has no figure.")
        return next(iter(figures.values()))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write what `--out` does into this folder: the data, the figures and report.html."""
        if not self._stored_files:
            return deliver(folder, self.write)
        source = self._stored_files()
        if Path(folder).expanduser().resolve().is_relative_to(source.resolve()):
            raise DimprobeError(f"These results were read from {source}. Choose a folder outside it.")
        return deliver(folder, partial(shutil.copytree, source, dirs_exist_ok=True))

    def stored_in(self, files: Callable[[], Path]) -> Self:
        """Say where its files are. `files` is called only if they are needed."""
        self._stored_files = files
        return self

    def files(self) -> Path:
        """A folder with its files, to read from. If there is none yet, a temporary one is written."""
        if not self._stored_files:
            self._stored_files = temporary_files(self.write)
        return self._stored_files()

    def _write_report(self, template: str, folder: Path, title: str, **content: Any) -> None:
        """Save the figures, and the page that shows them by the stems of their names."""
        from probing.report.figures.drawing import save_figures  # noqa: PLC0415 (Matplotlib)
        from probing.report.pages import write_page  # noqa: PLC0415 (Jinja)

        pictures = save_figures(self.figures(), folder)
        write_page(
            template, folder, title=title, outcome=self, view=self.view(), pictures=pictures, **content
        )

    def _pictures(self) -> list[str]:
        """The HTML that a notebook shows under the tables."""
        from probing.report.figures.drawing import as_html  # noqa: PLC0415 (Matplotlib)

        return list(map(as_html, list(self.figures().values())[:1]))

    def in_field_names(self) -> Self:
        """A copy whose notes and warnings advise on fields, for somebody who is not at a command line."""
        return _respelt(self, type(self.settings))

    def _view_in_python(self) -> View:
        view = self.view()
        return replace(view, remarks=[in_field_names(each, type(self.settings)) for each in view.remarks])

    def __repr__(self) -> str:
        return str(self._view_in_python())

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return self._view_in_python().as_html(self._pictures())


def temporary_files(fill: Callable[[Path], object]) -> Callable[[], Path]:
    """A function that fills a temporary folder on its first call. The folder lasts as long as the function does."""

    @cache
    def filled() -> tempfile.TemporaryDirectory[str]:
        folder = tempfile.TemporaryDirectory()
        fill(Path(folder.name))
        return folder

    return lambda: Path(filled().name)


def skipped_metrics(skipped: Mapping[str, int]) -> Metrics:
    return {("skipped", reason): count for reason, count in skipped.items()}


def _respelt(record: Any, kind: type[Settings]) -> Any:
    fields = type(record).model_fields.keys()
    changes = {
        name: [in_field_names(each, kind) for each in getattr(record, name)]
        for name in fields & {"notes", "warnings"}
    }
    if "results" in fields:
        changes["results"] = [
            _respelt(each, kind) if isinstance(each, Record) else each for each in record.results
        ]
    return record.model_copy(update=changes)
