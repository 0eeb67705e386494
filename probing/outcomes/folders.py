"""Reading an outcome back from the folder that it was saved in."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any, TypeVar

from probing.errors import DimprobeError
from probing.outcomes.ablate import ABLATION_FILE, AblateOutcome
from probing.outcomes.answer import ANSWERS_FILE, AnswerOutcome
from probing.outcomes.base import Outcome
from probing.outcomes.monitor import WATCHED_FILE, MonitorOutcome
from probing.outcomes.patch import PATCH_FILE, PatchOutcome
from probing.outcomes.probe import SUMMARY_FILE, ProbeOutcome
from probing.outcomes.steer import STEERING_FILE, SteerOutcome
from probing.outcomes.study import STUDY_FILE, StudyOutcome
from probing.outcomes.transfer import TRANSFER_FILE, TransferOutcome
from probing.schema import migrations
from probing.schema.fields import IN_MEMORY, Record, parse_settings
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Result

AnyRecord = TypeVar("AnyRecord", bound=Record)
# What a result records of its request.
_RECORDED = {
    "site",
    "pooling",
    "start_token",
    "precision",
    "seed",
    "split_by",
    "train_share",
    "estimator",
    "model",
}


_OUTCOME_FILES: dict[str, type[Outcome]] = {
    STUDY_FILE: StudyOutcome,
    PATCH_FILE: PatchOutcome,
    STEERING_FILE: SteerOutcome,
    ABLATION_FILE: AblateOutcome,
    WATCHED_FILE: MonitorOutcome,
    TRANSFER_FILE: TransferOutcome,
    ANSWERS_FILE: AnswerOutcome,
}


def read_outcome(folder: Path) -> Outcome | None:
    """The outcome in a folder, of whichever kind wrote it. None if the folder lacks the request."""
    if os.path.isfile(folder / SUMMARY_FILE):  # noqa: PTH113 (never raises)
        return read_probe(folder)
    for name, kind in _OUTCOME_FILES.items():
        if outcome := read_if_there(kind, folder / name):
            return outcome
    if os.path.isfile(folder / "summary.json"):  # noqa: PTH113
        raise DimprobeError(
            f"{folder} is a study's, from a release that wrote no {STUDY_FILE}. Give the study's id, or read "
            "curves.csv there."
        )
    return None


def read_probe(folder: Path, request: ProbeSettings | None = None) -> ProbeOutcome:
    """A probe's outcome, from the folder of all its files or from one result's folder within that.

    Where the folder lacks the request and none is given, the settings are as much of it as the results record.
    """
    file = folder / SUMMARY_FILE
    if os.path.isfile(file):  # noqa: PTH113 (never raises)
        with _refusing_damage(file):
            summary = json.loads(file.read_bytes())
            files = [folder / PurePath(name).name / "result.json" for name in summary["folders"]]
        documents = _documents(files, folder)
        with _refusing_damage(file):
            outcome = ProbeOutcome.model_validate(summary | {"results": documents})
        results, request = outcome.results, outcome.settings
    else:
        files = [*folder.glob("result.json")] or sorted(folder.glob("*/result.json"))
        results, outcome = [], None
        for file, document in zip(files, _documents(files, folder), strict=True):
            with _refusing_damage(file):
                document["pooling"] = document.get("pooling") or (request and request.pooling)
                results.append(
                    Result.model_validate(migrations.bare_result(document, file.parents[1] / "report.html"))
                )
    if len({(r.data_hash, r.model_revision, r.estimator, r.site, r.sae) for r in results}) > 1:
        raise DimprobeError(
            f"{folder} holds the results of more than one probe. Name one result's folder in it, or give each "
            "probe its own --out."
        )
    places = {result.folder: file.parent for result, file in zip(results, files, strict=True)}
    results.sort(key=lambda result: (result.attribute, result.layer))
    outcome = outcome or ProbeOutcome(settings=request or _recorded_request(results), results=[])
    return outcome.model_copy(update={"results": results, "unit": results[0].unit}).read_from(folder, places)


def read_if_there(record: type[AnyRecord], file: Path) -> AnyRecord | None:
    if not os.path.isfile(file):  # noqa: PTH113 (never raises)
        return None
    with _refusing_damage(file):
        return record.model_validate_json(file.read_bytes())


def _documents(files: list[Path], folder: Path) -> list[dict[str, Any]]:
    if not files and os.path.isfile(folder / STUDY_FILE):  # noqa: PTH113
        raise DimprobeError(
            f"{folder} is a study's, and holds none of its probes. Give one's id: results.csv there has each job_id."
        )
    if not files:
        raise DimprobeError(f"{folder} holds no result.json. Give a folder written by --out, or a job's id.")
    documents = []
    for file in files:
        with _refusing_damage(file):
            documents.append(dict(json.loads(file.read_bytes())))
    return documents


def _recorded_request(results: Sequence[Result]) -> ProbeSettings:
    """The request as far as the results record it. They lack the dataset's location, so it counts as data in memory."""
    first = results[0]
    request = first.model_dump(include=_RECORDED, exclude_none=True) | {
        "dataset": first.dataset.removesuffix(IN_MEMORY) + IN_MEMORY,
        "attributes": list(dict.fromkeys(result.attribute for result in results)),
        "layers": sorted({layer for result in results for layer in result.widths}),
        "joint": bool(first.layer_widths),
        "sae": first.sae and first.sae.name,
        "min_types": 1,
        **first.text_format.model_dump(exclude={"template", "date"}),
    }
    return parse_settings(ProbeSettings, request, stored=True)


@contextmanager
def _refusing_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise DimprobeError(f"{file} is missing or damaged, or is not a probe's. Fetch it again.") from None
