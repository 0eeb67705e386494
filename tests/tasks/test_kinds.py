"""Nothing that a kind of job needs can be forgotten."""

import inspect
import pkgutil
from typing import get_args

import pytest
from mlflow import MlflowClient
from pydantic import StringConstraints

from probing.outcomes.base import Outcome
from probing.report.view import View
from probing.schema.fields import LongText, Name, Role, Settings, parse_settings
from service.client import Client
from tasks.kinds import KINDS, Kind
from tasks.queue.tracker import Tracker
from tests.support.api import App, serving

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=list(KINDS))


def parts_of(annotation):
    yield annotation
    for part in get_args(annotation):
        yield from parts_of(part)


def unmarked_text(model):
    """The fields, in entries too, that are long enough for a path and have no role."""
    for name, info in model.model_fields.items():
        parts = list(parts_of(info.rebuild_annotation()))
        limits = [part.max_length or 10**9 for part in parts if isinstance(part, StringConstraints)]
        is_long = str in parts and max(limits, default=10**9) > 200
        if is_long and not any(isinstance(part, Role) for part in parts):
            yield f"{model.__name__}.{name}"
        for part in parts:
            if isinstance(part, type) and issubclass(part, Settings):
                yield from unmarked_text(part)


@every_kind
def test_every_long_text_says_what_it_names(kind):
    assert set(unmarked_text(kind.settings_model)) <= {"DatasetEntry.skip", "SteerSettings.instruction"}


def test_a_forgotten_role_would_be_found():
    class Entry(Settings):
        weights: str

    class Request(Settings):
        vocabulary: LongText | None
        entries: list[Entry]

    assert list(unmarked_text(Request)) == ["Request.vocabulary", "Entry.weights"]


@every_kind
def test_a_kind_has_an_operation_a_whole_outcome_and_a_valid_example(kind):
    operation = pkgutil.resolve_name(kind.operation)
    assert inspect.signature(operation).return_annotation is kind.outcome_model
    assert not inspect.isabstract(kind.outcome_model)
    assert parse_settings(kind.settings_model, kind.example).inputs()


class CountSettings(Settings):
    """Count the letters of a word."""

    word: Name

    def title(self):
        return f"letters of {self.word}"


class CountOutcome(Outcome):
    settings: CountSettings
    letters: int

    def view(self):
        return View([f"It has {self.letters} letters."], self.settings.word, [])

    def rows(self):
        return [{"letters": self.letters}]

    def write(self, folder):
        (folder / "letters.txt").write_text(str(self.letters))

    def metrics(self):
        return {("letters",): self.letters}


def count(request, context):
    return CountOutcome(settings=request, letters=len(request.word))


def test_a_new_kind_needs_only_its_classes_its_operation_and_a_row(tmp_path, monkeypatch):
    row = Kind("count", "/counts", CountSettings, CountOutcome, f"{__name__}:count", {"word": "a"})
    monkeypatch.setitem(KINDS, row.name, row)
    app = App(tmp_path)
    job_id = app.run(app.submit("/counts", word="probe"))
    assert Tracker(app.backend).catch_up(job_id)
    with serving(app.flask) as url:
        job = Client(url, quiet=True).job(job_id)
        outcome = job.results()
        assert (type(outcome), outcome.verdict, job.csv().split()) == (
            CountOutcome,
            "It has 5 letters.",
            ["letters", "5"],
        )
        assert job.artifact("letters.txt") == b"5"
    run = MlflowClient(app.backend.config.tracking_uri).get_run(outcome.run_id)
    assert run.data.metrics == {"letters": 5}
    assert run.data.tags["mlflow.note.content"].startswith("**It has 5 letters.**")
    app.backend.close()
