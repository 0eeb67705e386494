"""Matching the results of two probes, wherever their files are, for paired tests."""

from dataclasses import dataclass

from probing.errors import DimprobeError
from probing.outcomes.probe import ProbeOutcome
from probing.report.rows import read_token_scores
from probing.schema.results import Result, TokenScores, listed
from probing.stats.scores import PairedTest, paired_test


@dataclass(frozen=True)
class PairedResult:
    attribute: str
    layers: tuple[int | str, int | str]
    """The layers of the first result and of the second. A joint search has a range, as in 1–12."""
    model_labelled: bool
    test: PairedTest


def paired_tests(
    first: ProbeOutcome,
    second: ProbeOutcome,
    *,
    attribute: str | None = None,
    layers: tuple[int, int] | None = None,
    k: int | None = None,
) -> list[PairedResult]:
    """Test each result of the first against the second's for the same attribute.

    Where both have several layers and `layers` picks none, results are paired by layer too.
    """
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
            f"No results pair up. The first has {listed(first.results)}; the second has {listed(second.results)}."
        )
    return [
        PairedResult(
            one.attribute,
            (one.layer_label, other.layer_label),
            one.model_labelled or other.model_labelled,
            paired_test(_scores(first, one), _scores(second, other), k),
        )
        for one, other in pairs
    ]


def _scores(outcome: ProbeOutcome, result: Result) -> TokenScores:
    file = outcome.files_of(result) / "test_scores.csv"
    return read_token_scores(file.read_bytes().decode(errors="replace"))
