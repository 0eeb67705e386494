from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

from probing import DimprobeError
from probing.checks.rankings import compare_rankings
from probing.probe.examples import Examples
from probing.probe.prefilter import by_mean_difference, one_against_the_rest
from probing.probe.selection import select, splits_from_arrays
from probing.progress import no_progress
from probing.schema.probe_request import ProbeOptions


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_values_pick_in_turn_whatever_a_dimensions_unit(form):
    labels = np.arange(3000) % 3
    shifts = np.array([[5, 3, 0, 0, 0], [0, 0, 0, 3, 0], [0, 0, 2, 0, 0]])
    vectors = (np.random.default_rng(0).standard_normal((3000, 5)) + shifts[labels]) * [1, 1, 1, 1e-3, 1e3]
    vectors[:, :2] *= labels[:, None] == 0
    examples = [Examples(form(vectors), np.arange(3000), labels)]
    assert one_against_the_rest(examples) == [0, 3, 2, 1, 4]
    assert by_mean_difference(examples)[0] == 4


def test_rankings_on_wide_sparse_vectors_work_or_refuse():
    labels = np.arange(1200) % 2
    marks = sparse.csr_array((1.0 + labels, (np.arange(1200), 500 * labels)), (1200, 2**18))
    parts = [(marks + sparse.random_array(marks.shape, density=1e-4, rng=seed), labels) for seed in range(3)]
    splits, options = splits_from_arrays(*parts), ProbeOptions(k=1)
    probed = SimpleNamespace(
        splits=splits,
        options=options,
        fitted=select(splits, options),
        seed=0,
        intervals=lambda *_, **__: None,
    )
    rankings = compare_rankings(probed, ["random", "probeless", "one_vs_rest"], [], no_progress)
    assert [name for name, ranking in rankings.items() if ranking.curves.nmi[0] < 0.9] == ["random"]
    for name in ("linear", "rotation"):
        with pytest.raises(DimprobeError, match=f"The {name} ranking would turn .* dense"):
            compare_rankings(probed, [name], [], no_progress)
