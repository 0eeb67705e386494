import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from probing.embeddings.network import Network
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


@pytest.fixture
def server():
    """A local web server. `server.replies` maps a path to (status, headers, body); the rest is 404."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            site.requests.append(path)
            status, headers, body = site.replies.get(path, (404, {}, b""))
            self.send_response(status)
            for name, value in {"Content-Length": str(len(body)), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.replies, site.requests, site.url = {}, [], f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=(0.01,)).start()
        yield site
        site.shutdown()
