import pytest

from probing.stats.aggregates import dimensions_to_reach, mean_curve, milestones
from tests.support.planted import curves_of, result_of


@pytest.mark.parametrize(
    ("nmi", "expected"),
    [
        ([0.1, 0.25, 0.2, 0.46, 0.5, 0.3], [2, 4, 5]),
        ([0.3], [1, 1, 1]),
        ([-2.0, -0.1], [None, None, None]),
    ],
)
def test_dimensions_to_reach_a_share_of_the_final_lbnmi(nmi, expected):
    assert dimensions_to_reach(curves_of(nmi)) == dict(zip(["50", "90", "95"], expected, strict=True))


def test_a_result_that_stopped_early_keeps_its_last_score_in_a_mean():
    results = [result_of([0.2]), result_of([0.0, 0.4, 0.6])]
    assert mean_curve(results, "lbnmi") == pytest.approx([0.1, 0.3, 0.4])


@pytest.mark.parametrize(
    ("steps", "expected"), [(1, [1]), (2, [2]), (7, [2, 7]), (50, [2, 10, 50]), (60, [2, 10, 50, 60])]
)
def test_milestones_never_pass_the_last_step(steps, expected):
    assert milestones([result_of([0.1] * steps)]) == expected
