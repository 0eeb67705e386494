from types import SimpleNamespace

import pytest

from probing.schema.tagger_jobs import TaggerSettings
from tests.support.models import MINILM
from tests.support.taggers import SMALL, toy_settings, train


def trained(settings, folder):
    return SimpleNamespace(settings=settings, folder=folder, outcome=train(settings, folder))


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A factor graph for the made-up language."""
    folder = tmp_path_factory.mktemp("toy")
    return trained(toy_settings(folder), folder / "tagger")


@pytest.fixture(scope="session")
def english(tmp_path_factory):
    """A two-layer tagger for the sample corpus, barely trained."""
    changes = {"lstm_layers": 2, "pairwise": False, "transitions": False}
    settings = TaggerSettings(target="sample", target_size=50, upsample=1, epochs=1, **SMALL | changes)
    return trained(settings, tmp_path_factory.mktemp("english"))


@pytest.fixture(scope="session")
def frozen(tmp_path_factory):
    """A factor graph over a frozen transformer, for the sample corpus."""
    settings = TaggerSettings(target="sample", target_size=200, upsample=1, epochs=2, encoder=MINILM, **SMALL)
    return trained(settings, tmp_path_factory.mktemp("frozen"))
