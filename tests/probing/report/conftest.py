from types import SimpleNamespace

import pytest

from probing.schema.probe_request import ProbeSettings
from tests.support.planted import run_into, saved_figures, write_treebank, write_vectors


@pytest.fixture(scope="session")
def run_planted(tmp_path_factory):
    """Run the real pipeline on a generated treebank."""

    def run(attributes, *, words_per_value=30, **request):
        root = tmp_path_factory.mktemp("planted")
        vectors = write_treebank(root / "<i>bank", attributes, words_per_value=words_per_value)
        model = write_vectors(root / "words.vec", vectors)
        defaults = {"k": 4, "min_types": 5, "estimator": "blend", "bootstrap": 50}
        settings = ProbeSettings(dataset=str(root / "<i>bank"), model=model, **defaults | request)
        with saved_figures() as figures:
            outcome = run_into(root / "files", settings)
        result = outcome.results[0]
        return SimpleNamespace(
            outcome=outcome,
            result=result,
            vectors=vectors,
            figures=figures,
            root=root / "files",
            files=root / "files" / result.folder,
        )

    return run


@pytest.fixture(scope="session")
def planted(run_planted):
    """One result with every check that static vectors allow. A value and the words are hostile."""
    return run_planted(
        {"Number": ["$\\bad{$", "_Sing"]},
        controls=["random_labels"],
        rankings=["random", "probeless"],
        stability=2,
        plot_pairs=[(5, 3)],
    )
