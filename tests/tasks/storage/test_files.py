import io
import shutil
import zipfile

import pytest

from probing.errors import DimprobeError
from probing.io.disk import replacing
from service.api.app import create_app
from service.api.routing import Limits
from tasks.job import LeaseLostError, NotFoundError, WrongStateError
from tasks.network import LEASE_HEADER
from tasks.storage.artifacts import files_under, staging
from tasks.worker.workspace import Workspace
from tests.support.api import assert_problem
from tests.support.jobs import add_job, claim
from tests.support.secrets import BEARER


def upload(backend, files, name="name"):
    with staging(backend.scratch) as folder:
        for file_name, text in files.items():
            (folder / file_name).write_text(text)
        return backend.uploads.add(folder, name)


def zipped(files, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return stream.getvalue()


def exchange(backend, method, job, token, route, body=None):
    http = create_app(backend, Limits()).test_client()
    return http.open(
        f"/internal/jobs/{job.id}/{route}", method=method, headers={LEASE_HEADER: token, **BEARER}, data=body
    )


def test_an_upload_is_named_by_its_files_and_their_names(backend):
    first = upload(backend, {"train.conllu": "a", "dev.conllu": "b"}, "first")
    assert upload(backend, {"dev.conllu": "b", "train.conllu": "a"}, "second") == first
    swapped = upload(backend, {"train.conllu": "b", "dev.conllu": "a"})
    assert backend.uploads.all() == [swapped, first]
    assert (backend.uploads.path(first.id) / "dev.conllu").read_text() == "b"
    assert list(backend.scratch.iterdir()) == []


def test_an_upload_of_one_file_stands_for_that_file(backend):
    assert backend.uploads.path(upload(backend, {"vectors.npy": "x"}).id).name == "vectors.npy"


def test_empty_unknown_and_newer_uploads_are_refused(backend):
    with pytest.raises(DimprobeError, match="no files"):
        upload(backend, {})
    stored = upload(backend, {"x.conllu": "x"})
    # Joined to the store's folder, each of the first two would lead to a real upload.
    for name in (f"../uploads/{stored.id}", str(backend.uploads.folder(stored.id)), "upload-" + "0" * 32):
        with pytest.raises(NotFoundError):
            backend.uploads.get(name)
    manifest = backend.uploads.folder(stored.id) / "upload.json"
    manifest.write_text(manifest.read_text().replace('"format_version":1', '"format_version":2'))
    with pytest.raises(DimprobeError, match="newer dimprobe"):
        backend.uploads.get(stored.id)


def test_only_the_holder_of_the_lease_gets_and_sends_files(backend):
    job, stored = add_job(backend), upload(backend, {"x.conllu": "x"})
    stale = claim(backend, job)
    assert exchange(backend, "PUT", job, stale.token, "files", zipped({"old.txt": "old"})).status_code == 204
    backend.leases.lose(stale, "died")
    lease = claim(backend, job)
    with exchange(backend, "GET", job, lease.token, f"inputs/{stored.id}") as packed:
        assert zipfile.ZipFile(io.BytesIO(packed.data)).read("files/x.conllu") == b"x"
    exchange(backend, "PUT", job, lease.token, "files", zipped({"a/b.txt": "new"}))

    for token in (stale.token, ""):
        assert_problem(exchange(backend, "GET", job, token, f"inputs/{stored.id}"), 409)
        assert_problem(exchange(backend, "PUT", job, token, "files", zipped({"a/b.txt": "stale"})), 409)
    with pytest.raises(WrongStateError):
        backend.artifacts.names(backend.jobs.get(job.id))

    backend.leases.succeed(lease, "{}")
    job = backend.jobs.get(job.id)
    assert backend.artifacts.names(job) == ["a/b.txt"]
    assert backend.artifacts.path(job, "a/b.txt").read_text() == "new"
    assert len(list(backend.artifacts.folder(job).parent.iterdir())) == 1
    with pytest.raises(NotFoundError, match=r"It has: a/b\.txt"):
        backend.artifacts.path(job, "../../../jobs.db")


@pytest.mark.parametrize(
    "stream",
    [
        zipped({"../out.txt": "x"}),
        zipped({"/out.txt": "x"}),
        zipped({"big.txt": "x" * 1000}, zipfile.ZIP_DEFLATED),
        zipped({"cut.txt": "x" * 1000})[:500],
    ],
    ids=["parent", "absolute", "compressed", "cut"],
)
def test_a_bad_zip_changes_nothing(backend, stream):
    job = add_job(backend)
    assert_problem(
        exchange(backend, "PUT", job, claim(backend, job).token, "files", stream), 422, "plain zip"
    )
    assert backend.jobs.get(job.id).snapshot is None
    assert list(backend.scratch.iterdir()) == []


def test_a_later_attempt_restores_the_last_checkpoint(backend, tmp_path_factory):
    def attempt():
        claimed, lease = backend.leases.claim(job.id, "a worker")
        workspace = Workspace(backend, claimed, lease, tmp_path_factory.mktemp("scratch"), lambda *_: None)
        workspace.restore_checkpoint()
        return workspace, lease

    job = add_job(backend)
    first, lease = attempt()
    (first.folder / "epoch").write_text("1")
    first.save_checkpoint()
    (first.folder / "epoch").write_text("2, never saved")
    backend.leases.lose(lease, "died")
    with pytest.raises(LeaseLostError):
        first.save_checkpoint()
    assert (attempt()[0].folder / "epoch").read_text() == "1"


def test_only_folders_that_nobody_uses_are_cleared(backend):
    with staging(backend.scratch) as in_use:
        shutil.copytree(in_use.parent, f"{in_use.parent}-of-a-killed-process")
        backend.clear_leftovers()
        assert {entry.name for entry in backend.scratch.iterdir()} == {in_use.parent.name}


def test_a_file_that_is_being_replaced_is_listed_once(tmp_path):
    (tmp_path / "result.json").write_text("old")
    with replacing(tmp_path / "result.json") as draft:
        draft.write_text("new")
        assert list(files_under(tmp_path)) == ["result.json"]
