"""Nothing that a kind of job needs can be forgotten."""

import inspect
import pkgutil
from typing import get_args

import pytest
from pydantic import StringConstraints

from probing.schema.fields import LongText, Role, Settings, parse_settings
from tasks.kinds import KINDS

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
    assert set(unmarked_text(kind.settings_model)) <= {"DatasetEntry.skip"}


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
