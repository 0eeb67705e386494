import io
import os
import zipfile

import pytest

from probing.errors import DimprobeError
from tasks.exchange import pack_input, receive_files
from tasks.job import LeaseLostError, NotFoundError, WrongStateError
from tasks.running.workspace import Workspace
from tests.support.jobs import add_job, claim


def upload(backend, files, name="name"):
    with backend.uploads.staging() as folder:
        for file_name, text in files.items():
            (folder / file_name).write_text(text)
        return backend.uploads.add(folder, name)


def zipped(files, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return io.BytesIO(stream.getvalue())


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
    with pytest.raises(NotFoundError):
        backend.uploads.get("..")
    stored = upload(backend, {"x.conllu": "x"})
    manifest = backend.uploads.folder(stored.id) / "upload.json"
    manifest.write_text(manifest.read_text().replace('"format_version":1', '"format_version":2'))
    with pytest.raises(DimprobeError, match="newer dimprobe"):
        backend.uploads.get(stored.id)


def test_only_the_holder_of_the_lease_gets_and_sends_files(backend):
    job, stored = add_job(backend), upload(backend, {"x.conllu": "x"})
    stale = claim(backend, job)
    receive_files(backend, job.id, stale.token, zipped({"old.txt": "old"}))
    backend.leases.lose(stale, "died")
    lease = claim(backend, job)
    with pack_input(backend, job.id, lease.token, stored.id) as packed:
        assert zipfile.ZipFile(packed).read("files/x.conllu") == b"x"
    receive_files(backend, job.id, lease.token, zipped({"a/b.txt": "new"}))

    for token in (stale.token, ""):
        with pytest.raises(LeaseLostError):
            pack_input(backend, job.id, token, stored.id)
        with pytest.raises(LeaseLostError):
            receive_files(backend, job.id, token, zipped({"a/b.txt": "stale"}))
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
        io.BytesIO(zipped({"cut.txt": "x" * 1000}).read(500)),
    ],
)
def test_a_bad_zip_changes_nothing(backend, stream):
    job = add_job(backend)
    with pytest.raises(DimprobeError, match="plain zip"):
        receive_files(backend, job.id, claim(backend, job).token, stream)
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


def test_only_old_scratch_folders_are_cleared(backend):
    for name in ("old", "in use"):
        (backend.scratch / name).mkdir()
    os.utime(backend.scratch / "old", (0, 0))
    backend.clear_scratch()
    assert [entry.name for entry in backend.scratch.iterdir()] == ["in use"]
