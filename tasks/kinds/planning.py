"""From a request to its rows of the job table."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from probing.schema.fields import Input, Role, Settings
from tasks.kinds.filing import UNFILED, Filing
from tasks.kinds.registry import kind_named
from tasks.table.job_store import NewJob


def plan(
    kind_name: str,
    settings: Settings,
    time_limit: float,
    admit: Callable[[Input], str],
    filing: Filing = UNFILED,
    **columns: Any,
) -> tuple[NewJob, list[NewJob]]:
    """A request as rows of the job table: its own, and its members'. All get the tags and `columns`."""
    kind = kind_named(kind_name)
    # A study's name is a setting too, since it heads the report.
    if filing.name and "name" in type(settings).model_fields:
        settings = settings.model_copy(update={"name": filing.name})
    # A pattern is admitted as what it becomes in each member.
    admitted = settings.with_inputs(
        lambda named: named.text if named.role is Role.MODEL_PATTERN else admit(named)
    )
    settings = kind.settle(admitted)
    members = [
        replace(plan(member_kind, member, time_limit, admit, filing, **columns)[0], name=name, rerun_of=None)
        for name, member_kind, member in kind.members(settings)
    ]
    # For the filters of the list. A study is found through its members.
    first = {} if members else {named.role: named.text for named in reversed(settings.inputs())}
    request = NewJob(
        kind=kind_name,
        settings=settings.model_dump(mode="json"),
        treebank=_indexable(first.get(Role.DATASET)),
        model=_indexable(first.get(Role.MODEL)),
        device=kind.device(settings),
        time_limit=time_limit,
        name=getattr(settings, "name", filing.name),
        tags=filing.tags,
        **columns,
    )
    return request, members


def _indexable(text: str | None) -> str | None:
    """PostgreSQL cannot index more than about 2,700 bytes."""
    return text and text[:600]
