"""Matching the results of two probes, wherever their files are, for paired tests."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from probing.errors import DimprobeError
from probing.outcomes.probe import ProbeOutcome
from probing.report.rows import read_token_scores
from probing.schema.curves import Difference
from probing.schema.results import Result, TokenScores, listed
from probing.stats.aggregates import group_by
from probing.stats.overlap import holm
from probing.stats.scores import PairedTest, paired_test
from probing.studies.summary import Contest, StudyResult, at_chosen_layers, at_last_step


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


def contests(results: Sequence[StudyResult], members: Mapping[int, ProbeOutcome]) -> list[Contest]:
    """Each of a study's series against its first. With several seeds there is no one pair of probes to test."""
    found = []
    chosen = at_last_step(at_chosen_layers(results)) if len({each.seed for each in results}) == 1 else []
    for rival, *others in group_by(chosen, lambda each: (each.dataset_name, each.attribute)).values():
        for other in others:
            score = rival.deciding if other.deciding == other.curves.lead else other.deciding
            with suppress(DimprobeError):  # They were scored on other examples, or on too few.
                test = paired_test(
                    _scores(members[other.member], other), _scores(members[rival.member], rival)
                )
                found.append((other, rival, score, getattr(test, score.name)))
    adjusted = holm([difference.p_value for *_, difference in found])
    return [
        Contest(
            dataset=own.dataset_name,
            attribute=own.attribute,
            series=own.series,
            rival=rival.series,
            score=score.label,
            difference=difference,
            is_clear=p_value < 0.05 and _has_winner(own, rival, difference),
        )
        for (own, rival, score, difference), p_value in zip(found, adjusted, strict=True)
    ]


def _has_winner(own: Result, rival: Result, difference: Difference) -> bool:
    """Of two probes that know nothing, one can still be the less lucky."""
    return bool(difference.sign) and (own if difference.sign > 0 else rival).is_above_chance


def _scores(outcome: ProbeOutcome, result: Result) -> TokenScores:
    file = outcome.files_of(result) / "test_scores.csv"
    return read_token_scores(file.read_bytes().decode(errors="replace"))
