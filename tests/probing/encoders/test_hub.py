"""Against a local stand-in for the Hub, in a fresh process, since its client reads the address on import."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.support.embedding import run_python

COMMIT = "c0ffee" + "0" * 34
FETCH = """
    import sys
    from probing.encoders.hf import checkpoint as hub
    from probing.encoders.hf.checkpoint import Checkpoint
    from probing.encoders.naming import parse_source
    from probing.errors import DimprobeError
    for request in sys.argv[1:]:
        name, _, revision = request.partition("@")
        try:
            pending = None if hub.is_downloaded(name, revision or None) else hub.address(name)
            checkpoint = Checkpoint(parse_source(name), revision or None)
            checkpoint.fetch_tokenizer()
            checkpoint.fetch_weights(lambda *_: None)
            print(pending, checkpoint.revision, *sorted(path.name for path in checkpoint.folder.iterdir()))
        except DimprobeError as error:
            print(error.field, error)
"""


@pytest.fixture
def server():
    """Answers HEAD too, as the Hub does. `server.replies` maps a path to (status, headers, body); the rest is 404."""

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


def publish(server, name, files, branch="main"):
    files = {"config.json": b"{}", "tokenizer.json": b"[]", "tokenizer_config.json": b"{ }", **files}
    listing = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}
    server.replies[f"/api/models/{name}/revision/{COMMIT}"] = (200, {}, json.dumps(listing).encode())
    tree = [
        {"type": "file", "path": file, "size": len(body), "oid": "0" * 40} for file, body in files.items()
    ]
    server.replies[f"/api/models/{name}/tree/{COMMIT}"] = (200, {}, json.dumps(tree).encode())
    for file, body in files.items():
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        for revision in (branch, COMMIT):
            server.replies[f"/{name}/resolve/{revision}/{file}"] = (200, headers, body)


def hub_environment(server, folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return environment | {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(folder / "hf"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


@pytest.fixture
def fetch(server, tmp_path):
    return lambda *requests: run_python(FETCH, *requests, env=hub_environment(server, tmp_path)).splitlines()


def test_only_the_files_that_we_load_are_fetched_and_only_once(server, fetch):
    index = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}).encode()
    weights = {"model.safetensors.index.json": index, "one.safetensors": b"1", "two.safetensors": b"2"}
    publish(server, "lab/bert", {**weights, "pytorch_model.bin": b"3", "modeling.py": b"4"}, branch="step100")
    files = " ".join(sorted([*weights, "config.json", "tokenizer.json", "tokenizer_config.json"]))

    assert fetch("lab/bert@step100") == [f"{server.url}/lab/bert {COMMIT} {files}"]
    server.requests.clear()
    assert fetch("lab/bert@step100", f"lab/bert@{COMMIT}") == [f"None {COMMIT} {files}"] * 2
    assert server.requests == []


def test_each_wrong_request_gets_one_message_and_only_a_broken_hub_is_asked_again(server, fetch):
    publish(server, "lab/old", {"pytorch_model.bin": b"1"})
    failures = {
        "/lab/old/resolve/v9/config.json": (404, {"X-Error-Code": "RevisionNotFound"}, b""),
        "/lab/gated/resolve/main/config.json": (403, {"X-Error-Code": "GatedRepo"}, b""),
        "/lab/typo/resolve/main/config.json": (401, {}, b""),
        "/lab/down/resolve/main/config.json": (503, {}, b""),
    }
    server.replies |= failures

    pickled, revision, gated, typo, down, escape = fetch(
        "lab/old", "lab/old@v9", "lab/gated", "lab/typo", "lab/down", "lab/old@../../x"
    )

    assert pickled.startswith("model lab/old has only pickled weights")
    assert revision.startswith("revision lab/old has no revision 'v9'")
    assert gated.startswith("model lab/gated is gated")
    assert "has no transformers model 'lab/typo'" in typo
    assert "fasttext:LANG" in typo
    assert typo.endswith("Already downloaded: lab/old.")
    assert down.startswith(f"model Could not fetch 'lab/down' from {server.url}")
    assert escape == "revision '../../x' is not a branch, a tag or a commit."
    assert [server.requests.count(path) for path in failures] == [1, 1, 1, 4]
    assert not any("pytorch_model" in path for path in server.requests)


def test_of_a_repository_of_saes_only_the_one_asked_for_is_fetched(server, tmp_path):
    root = Path(__file__).with_name("references") / "sparsify"
    publish(
        server,
        "lab/saes",
        {path.relative_to(root).as_posix(): path.read_bytes() for path in root.glob("*/*")},
    )
    server.replies["/api/models/lab/saes"] = server.replies[f"/api/models/lab/saes/revision/{COMMIT}"]
    code = """
        from probing.encoders.sae.files import read_saes
        asked = ("lab/saes", [2]), ("lab/saes:layers.1", "last"), ("lab/saes", "last"), ("lab/none", "last")
        for location, layers in asked:
            try:
                print(read_saes(location, layers, joint=False)[0].activation)
            except ValueError as error:
                print(error)
    """
    by_layer, by_folder, several, absent = run_python(
        code, env=hub_environment(server, tmp_path)
    ).splitlines()
    assert by_layer == by_folder == "groupmax"
    assert ("holds 3 SAEs" in several, "has no SAE 'lab/none'" in absent) == (True, True)
    assert not any("layers.0" in path for path in server.requests)

    offline = hub_environment(server, tmp_path) | {"HF_HUB_OFFLINE": "1"}
    assert run_python(code, env=offline).splitlines()[:2] == ["groupmax"] * 2
