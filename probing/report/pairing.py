"""Matching the results of two probes, wherever their files are, for paired tests."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from probing.errors import DimprobeError
from probing.report.token_scores import read_token_scores
from probing.schema.results import Result
from probing.stats.paired import PairedTest, TokenScores, paired_test


@dataclass(frozen=True)
class Side:
    """One of the two probes."""

    results: list[Result]
    read_scores: Callable[[Result], bytes]
    """Gives a result's test_scores.csv."""

    def scores(self, result: Result) -> TokenScores:
        return read_token_scores(self.read_scores(result).decode(errors="replace"))


@dataclass(frozen=True)
class PairedResult:
    attribute: str
    layers: tuple[int, int]
    model_labelled: bool
    test: PairedTest


def side_in_folder(folder: Path) -> Side:
    """From one result's folder, or from the folder of all of a probe's files."""
    files = [*folder.glob("result.json")] or sorted(folder.glob("*/result.json"))
    if not files:
        raise DimprobeError(f"{folder} holds no result.json. Give a folder written by --out, or a job's id.")
    try:
        found = {file.parent: Result.model_validate_json(file.read_bytes()) for file in files}
    except ValidationError:
        raise DimprobeError(
            f"A result.json in {folder} is damaged, or is not a probe's. Fetch it again."
        ) from None
    if len({(result.data_hash, result.model_revision, result.estimator) for result in found.values()}) > 1:
        raise DimprobeError(
            f"{folder} holds the results of more than one probe. Name one result's folder in it, or give each "
            "probe its own --out."
        )
    places = {id(result): place for place, result in found.items()}
    in_order = sorted(found.values(), key=lambda result: (result.attribute, result.layer))
    return Side(in_order, lambda result: (places[id(result)] / "test_scores.csv").read_bytes())


def paired_tests(
    first: Side,
    second: Side,
    *,
    attribute: str | None = None,
    layers: tuple[int, int] | None = None,
    k: int | None = None,
) -> list[PairedResult]:
    """Results pair by attribute, and by layer too where both sides have several and `layers` picks none."""
    ones, others = (
        [
            result
            for result in side.results
            if result.attribute.lower() == (attribute or result.attribute).lower()
            and (layers is None or result.layer == layers[position])
        ]
        for position, side in enumerate((first, second))
    )
    by_layer = all(len({result.layer for result in results}) > 1 for results in (ones, others))
    pairs = [
        (one, other)
        for one in ones
        for other in others
        if one.attribute == other.attribute and (one.layer == other.layer or not by_layer)
    ]
    if not pairs:
        raise DimprobeError(
            f"No results pair up. The first has {_listed(first)}; the second has {_listed(second)}."
        )
    return [
        PairedResult(
            one.attribute,
            (one.layer, other.layer),
            one.model_labelled or other.model_labelled,
            paired_test(first.scores(one), second.scores(other), k),
        )
        for one, other in pairs
    ]


def _listed(side: Side) -> str:
    return ", ".join(f"{result.attribute} at layer {result.layer}" for result in side.results) or "none"
