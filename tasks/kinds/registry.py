"""The kinds of job, by the names that the job table stores."""

import pkgutil
from typing import Any

from probing.errors import DimprobeError
from tasks.kinds.kind import Kind

_KINDS = {
    "probe": "tasks.kinds.probe:ProbeKind",
    "study": "tasks.kinds.study:StudyKind",
    "tagger": "tasks.kinds.tagger:TrainingKind",
    "evaluation": "tasks.kinds.tagger:EvaluationKind",
    "tagging": "tasks.kinds.tagger:TaggingKind",
}


def kind_named(name: str) -> Kind[Any, Any]:
    if name not in _KINDS:
        raise DimprobeError(
            f"This dimprobe knows no job of kind {name!r}, only {', '.join(_KINDS)}. Upgrade it."
        )
    return pkgutil.resolve_name(_KINDS[name])()
