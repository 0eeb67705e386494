"""A probe's files, as far as they can be read back without torch or matplotlib."""

import csv
import io
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Literal, TypeVar, get_args

import numpy as np
from pydantic import ValidationError

from probing.errors import DimprobeError
from probing.report.rows import not_a_formula
from probing.report.study.tables import STUDY_FILE
from probing.schema.fields import Record
from probing.schema.patches import PatchOutcome
from probing.schema.plots import Undrawn
from probing.schema.probe_request import Pooling, ProbeSettings
from probing.schema.results import Result, TokenScores
from probing.schema.steering import SteeringBasis, SteerOutcome
from probing.studies.summary import StudyOutcome

SUMMARY_FILE, UNDRAWN_FILE, PATCH_FILE = "outcome.json", "undrawn.json", "patching.json"
BASIS_FILE, STEERING_FILE = "steering_basis.json", "steering.json"
AnyRecord = TypeVar("AnyRecord", bound=Record)
_POOLING_ROW = '>pooling</th><td class="text"><code>&#34;{}&#34;<'

_TOKEN_COLUMNS = ["sentence", "sentence_id", "position", "word", "value"]


class Summary(Record):
    """`outcome.json`: what a folder's results have in common."""

    format_version: Literal[1] = 1
    settings: ProbeSettings
    folders: list[str]
    skipped: dict[str, int]
    notes: list[str]


def read_results(folder: Path) -> dict[Path, Result]:
    """From one result's folder, or from the folder of all of a probe's files. Each comes with its own folder."""
    summary = read_summary(folder)
    listed = [folder / PurePath(name).name / "result.json" for name in summary.folders] if summary else []
    files = listed or [*folder.glob("result.json")] or sorted(folder.glob("*/result.json"))
    if not files and os.path.isfile(folder / STUDY_FILE):  # noqa: PTH113
        raise DimprobeError(
            f"{folder} is a study's, and holds none of its probes. Give one's id: results.csv there has each job_id."
        )
    if not files:
        raise DimprobeError(f"{folder} holds no result.json. Give a folder written by --out, or a job's id.")
    found = {file.parent: _read(Result, file) for file in files}
    probes = {(r.data_hash, r.model_revision, r.estimator, r.site, r.sae) for r in found.values()}
    if len(probes) > 1:
        raise DimprobeError(
            f"{folder} holds the results of more than one probe. Name one result's folder in it, or give each "
            "probe its own --out."
        )
    return dict(sorted(found.items(), key=lambda pair: (pair[1].attribute, pair[1].layer)))


def read_summary(folder: Path) -> Summary | None:
    return _read_if_there(Summary, folder / SUMMARY_FILE)


def read_undrawn(folder: Path) -> Undrawn | None:
    return _read_if_there(Undrawn, folder / UNDRAWN_FILE)


def read_patching(folder: Path) -> PatchOutcome | None:
    return _read_if_there(PatchOutcome, folder / PATCH_FILE)


def read_steering(folder: Path) -> SteerOutcome | None:
    return _read_if_there(SteerOutcome, folder / STEERING_FILE)


def read_basis(folder: Path) -> SteeringBasis | None:
    """None in a result's folder from before steering."""
    return _read_if_there(SteeringBasis, folder / BASIS_FILE)


def read_study(folder: Path) -> StudyOutcome | None:
    """None unless the folder is a study's."""
    if study := _read_if_there(StudyOutcome, folder / STUDY_FILE):
        return study
    if os.path.isfile(folder / "summary.json"):  # noqa: PTH113
        raise DimprobeError(
            f"{folder} is a study's, from a release that wrote no {STUDY_FILE}. Give the study's id, or read "
            "curves.csv there."
        )
    return None


def reported_pooling(place: Path) -> Pooling | None:
    """The first release recorded a result's pooling nowhere in its files but in the report's settings."""
    with suppress(OSError):
        page = (place.parent / "report.html").read_text(encoding="utf-8")
        return next((each for each in get_args(Pooling) if _POOLING_ROW.format(each) in page), None)
    return None


def _read_if_there(record: type[AnyRecord], file: Path) -> AnyRecord | None:
    return _read(record, file) if os.path.isfile(file) else None  # noqa: PTH113


def _read(record: type[AnyRecord], file: Path) -> AnyRecord:
    try:
        return record.model_validate_json(file.read_bytes())
    except (OSError, ValidationError):
        raise DimprobeError(f"{file} is missing or damaged, or is not a probe's. Fetch it again.") from None


def write_token_scores(scores: TokenScores, path: Path) -> None:
    # One format for a whole row is several times as fast as the csv module's cell by cell.
    formats = (",%d" if each.dtype == bool else ",%.7g" for each in scores.columns.values())
    numbers, table = (
        "".join(each * scores.steps for each in formats) + "\n",
        np.vstack([*scores.columns.values()]),
    )
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(_header(scores.columns, scores.steps)) + "\n")
        writer = csv.writer(file, lineterminator="", quoting=csv.QUOTE_NONNUMERIC)
        for i, (name, position, form, value) in enumerate(scores.tokens):
            name, form, value = map(not_a_formula, (name, form, value))
            writer.writerow([scores.sentences[i], name, int(position), form, value])
            file.write(numbers % tuple(table[:, i].tolist()))


def read_token_scores(text: str) -> TokenScores:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # An example may be a whole long text.
    header, *rows = list(csv.reader(io.StringIO(text, newline=""))) or [[]]
    first = len(_TOKEN_COLUMNS)
    names = list(dict.fromkeys(heading.rpartition("_")[0] for heading in header[first:]))
    steps = (len(header) - first) // max(len(names), 1)
    if rows and names and header == _header(names, steps) and all(len(row) == len(header) for row in rows):
        with suppress(ValueError):
            numbers = np.array([row[first:] for row in rows], dtype=np.float64).T
            return TokenScores(
                tokens=[tuple(map(_as_written_now, row[1:first])) for row in rows],
                sentences=np.array([row[0] for row in rows], dtype=np.int64),
                columns=dict(zip(names, np.split(numbers, len(names)), strict=True)),
            )
    raise DimprobeError("This is not a whole test_scores.csv. Fetch the file again, or run the probe again.")


def _as_written_now(cell: str) -> str:
    """Earlier releases wrote -1 as '-1, and their examples must still pair with today's."""
    return not_a_formula(cell[1:]) if cell.startswith("'-") else cell


def _header(names: Iterable[str], steps: int) -> list[str]:
    scores = [f"{name}_{step}" for name in names for step in range(1, steps + 1)]
    return _TOKEN_COLUMNS + scores
