import gzip
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from probing.errors import DimprobeError
from probing.io import downloads
from probing.io.downloads import NoSuchDownloadError, download
from tests.support.treebanks import file_server

BODY = Random(0).randbytes(700_000)


@pytest.fixture(autouse=True)
def no_delays(monkeypatch):
    monkeypatch.setattr(downloads, "FIRST_PAUSE_SECONDS", 0)


def cut_off(handler):
    handler.reply(BODY[:1000], {"Content-Length": len(BODY)})


def leftovers(folder):
    return [path.name for path in folder.iterdir() if path.suffix != ".lock"]


def test_a_file_is_fetched_once_and_appears_only_when_whole(tmp_path):
    target, reports = tmp_path / "new" / "file", []

    def progress(stage, done, total):
        reports.append((done, total, target.exists()))

    with file_server({"/file": [BODY]}) as (url, asked):
        download(f"{url}/file", target, progress)
        download(f"{url}/file", target, progress)
    assert target.read_bytes() == BODY
    assert asked == ["/file"]
    assert len(reports) > 2
    assert reports == sorted(reports)
    assert reports[-1] == (len(BODY), len(BODY), False)


@pytest.mark.parametrize("failure", [503, 429, cut_off])
def test_a_passing_failure_is_retried(tmp_path, failure):
    with file_server({"/file": [failure, failure, BODY]}) as (url, asked):
        assert download(f"{url}/file", tmp_path / "file").read_bytes() == BODY
    assert len(asked) == 3


@pytest.mark.parametrize(
    ("failure", "attempts", "message"),
    [(500, 4, "answered 500, in 4 attempts"), (cut_off, 4, "broke off"), (403, 1, "answered 403")],
)
def test_a_lasting_failure_is_explained_and_leaves_nothing(tmp_path, failure, attempts, message):
    with file_server({"/file": [failure]}) as (url, asked), pytest.raises(DimprobeError, match=message):
        download(f"{url}/file", tmp_path / "file")
    assert len(asked) == attempts
    assert leftovers(tmp_path) == []


def test_a_missing_file_is_not_retried_and_the_message_hides_the_password(tmp_path):
    with file_server({}) as (url, asked), pytest.raises(NoSuchDownloadError) as caught:
        download(url.replace("//", "//me:secret@") + "/file", tmp_path / "file")
    assert asked == ["/file"]
    assert f"{url}/file" in str(caught.value)
    assert "secret" not in str(caught.value)


def test_a_server_that_is_down(tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(DimprobeError, match="could not be reached"):
            download(f"http://127.0.0.1:{unheard.getsockname()[1]}/file", tmp_path / "file")


def test_an_address_with_no_scheme(tmp_path):
    with pytest.raises(DimprobeError, match="address is not usable"):
        download("no-scheme/file", tmp_path / "file")


def test_a_redirect_to_a_gzip_file_of_unannounced_size_keeps_its_bytes(tmp_path):
    packed = gzip.compress(BODY)
    replies = {
        "/old": [lambda handler: handler.reply(b"", {"Location": "/new"}, status=302)],
        "/new": [lambda handler: handler.reply(packed, {"Content-Encoding": "gzip"})],
    }
    with file_server(replies) as (url, _):
        assert download(f"{url}/old", tmp_path / "file.gz").read_bytes() == packed


def test_two_callers_at_once_make_one_request(tmp_path):
    def slowly(handler):
        time.sleep(0.2)
        handler.reply(BODY, {"Content-Length": len(BODY)})

    with file_server({"/file": [slowly]}) as (url, asked), ThreadPoolExecutor() as pool:
        bodies = list(pool.map(lambda _: download(f"{url}/file", tmp_path / "file").read_bytes(), range(2)))
    assert bodies == [BODY, BODY]
    assert asked == ["/file"]


def test_cancelling_leaves_nothing_and_frees_the_lock(tmp_path):
    def cancel(stage, done, total):
        raise KeyboardInterrupt

    with file_server({"/file": [BODY[:1000]]}) as (url, _):
        with pytest.raises(KeyboardInterrupt):
            download(f"{url}/file", tmp_path / "file", cancel)
        assert leftovers(tmp_path) == []
        assert download(f"{url}/file", tmp_path / "file").read_bytes() == BODY[:1000]


def test_a_destination_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with file_server({}) as (url, _), pytest.raises(DimprobeError, match=r"Cannot write .*DIMPROBE_CACHE"):
        download(f"{url}/file", tmp_path / "file" / "below")
