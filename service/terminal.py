"""Writing to a terminal. Words and labels come from users' files, so nothing is read as markup."""

import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, Self

from rich import box
from rich import progress as columns
from rich.console import Console
from rich.table import Table
from rich.text import Text

from probing.progress import Overall, Progress, in_words

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 60


def is_typed_at_a_prompt() -> bool:
    """Whether the user typed this command.

    A script's commands write to the terminal too, but do not lead its foreground.
    """
    if not (sys.stdout.isatty() and sys.stderr.isatty()):
        return False
    try:
        return os.tcgetpgrp(sys.stdout.fileno()) == os.getpid()
    except OSError:  # The terminal has no job control.
        return True


def say(text: str = "") -> None:
    """Print on stdout."""
    print(_printable(text), flush=True)


def remark(text: str) -> None:
    """Print on stderr, which is for everything but the answer."""
    print(_printable(text), file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    """A pydantic model, or plain data."""
    content = document.model_dump(mode="json") if hasattr(document, "model_dump") else document
    print(json.dumps(content), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers are aligned right, floats have three decimals, and None is a dash."""
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column, title in enumerate(header):
        numeric = any(isinstance(row[column], int | float) for row in rows)
        table.add_column(Text(_printable(title)), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    # A pipe has no width, and whatever reads it wants one row a line.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as drawn:  # By itself, rich would end the process at a closed pipe.
        console.print(table)
    print(drawn.get(), end="", flush=True)


@contextmanager
def show_progress(overall: Overall | None = None) -> Iterator[Progress]:
    """One bar on a terminal, or a line each minute in a log, always on stderr."""
    if not sys.stderr.isatty():
        yield _ProgressLines()
        return
    bars = columns.Progress(
        columns.SpinnerColumn(),
        columns.TextColumn("{task.description}", markup=False),
        columns.BarColumn(),
        columns.TaskProgressColumn(),
        columns.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
    )
    bar, share = bars.add_task("starting", total=1), overall or Overall()

    def advance(stage: str, done: int, total: int) -> None:
        bars.update(bar, description=_printable(in_words(stage)), completed=share.advance(stage, done, total))

    with bars:
        yield advance


class Working:
    """Shows progress, and keeps what libraries print off stdout, which is for the answer alone."""

    def __init__(self) -> None:
        self._overall = Overall()

    def __enter__(self) -> Self:
        self._shown = ExitStack()
        self._shown.enter_context(redirect_stdout(sys.stderr))
        self._progress = self._shown.enter_context(show_progress(self._overall))
        return self

    def __exit__(self, *_: object) -> None:
        self._shown.close()

    def __call__(self, stage: str, done: int, total: int) -> None:
        self._progress(stage, done, total)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Hide the progress, to print an answer that comes before the work has ended."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()


class _ProgressLines:
    """Progress for a log. A short job prints none, so that its output begins with its answer."""

    def __init__(self) -> None:
        self._printed_at = time.monotonic()

    def __call__(self, stage: str, done: int, total: int) -> None:
        if time.monotonic() > self._printed_at + _SECONDS_BETWEEN_LINES:
            remark(f"{in_words(stage)}: {done / total:.0%}" if total else in_words(stage))
            self._printed_at = time.monotonic()


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:z.3f}" if isinstance(value, float) else _printable(str(value))


def _printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
