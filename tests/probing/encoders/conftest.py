import pytest

from probing.encoders.hf.runner import Runner
from tests.support.embedding import is_sample
from tests.support.models import save_tiny_model


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DIMPROBE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def passes(monkeypatch):
    """The layers and the shape of every batch that reaches a model."""
    seen = []
    read = Runner.read

    def recorded(runner, keywords, sites, take, *rest):
        if not is_sample(keywords):
            seen.append(([site.layer for site in sites], tuple(keywords["input_ids"].shape)))
        return read(runner, keywords, sites, take, *rest)

    monkeypatch.setattr(Runner, "read", recorded)
    return seen
