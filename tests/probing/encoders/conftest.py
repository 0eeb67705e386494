import pytest

from probing.encoders.hf.network import Network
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
    hidden_states = Network.hidden_states

    def recorded(network, tokens, mask, layers):
        seen.append((layers, tuple(tokens.shape)))
        return hidden_states(network, tokens, mask, layers)

    monkeypatch.setattr(Network, "hidden_states", recorded)
    return seen
