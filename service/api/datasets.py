"""`/datasets` and `/inspections`: uploads, each named by its content, and what a dataset offers to probe.

Each part of an archive's paths is checked before it is joined to the folder, so nothing can land outside it.
"""

import bz2
import errno
import gzip
import io
import lzma
import os
import re
import stat
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import IO, Any

from flask import Response, request, url_for
from flask_openapi3 import APIBlueprint, FileStorage
from pydantic import BaseModel, ConfigDict, Field
from werkzeug.exceptions import RequestEntityTooLarge

from probing.data.inspection import Inspection, inspect_dataset
from probing.data.media import medium_of
from probing.data.reading import data_of, dataset_of, eligibility_of
from probing.data.sources import (
    data_in,
    find_files,
    flat_name,
    folder_at,
    paths_of,
    pending_download,
    split_named,
)
from probing.data.tables.files import may_name_files, media_in, tables_of_media
from probing.data.tables.formats import unpacked_size
from probing.data.tables.layouts import named_files
from probing.errors import DimprobeError
from probing.schema.fields import Input, Name, parse_settings
from probing.schema.probe_request import CorpusSettings
from service.api.routing import (
    MAX_UPLOAD_FILES,
    DryRun,
    IdPath,
    Paging,
    Parameters,
    Refusal,
    api_blueprint,
    backend,
    deleting,
    json_body,
    json_content,
    limits,
    problem,
    problems,
    read_json,
    reply,
)
from service.documents import Deletion, StoredUpload, UploadPage
from tasks.storage.artifacts import staging
from tasks.storage.inputs import Upload, confined, is_upload_id

Entries = Iterator[tuple[str, IO[bytes]]]

_PIECE_BYTES = 1 << 20
_MOST_ENTRIES, _DEEPEST = 20_000, 8
_ROOM_FOR_HEADERS = 2048 * _MOST_ENTRIES
_TAR_FORMATS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".tar": lambda stream: stream,
    ".tar.gz": gzip.open,
    ".tgz": gzip.open,
    ".tar.bz2": bz2.open,
    ".tar.xz": lzma.open,
}
_FILE_NAME = re.compile(r"[^./\\\x00-\x1f\x7f\ud800-\udfff][^/\\\x00-\x1f\x7f\ud800-\udfff]*")
# RuntimeError is zipfile's word for encryption, and the parent of the RecursionError of endless tar headers.
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    ValueError,
)


def archive_suffix(name: str) -> str | None:
    return next((suffix for suffix in (".zip", *_TAR_FORMATS) if name.lower().endswith(suffix)), None)


class Unpacker:
    """Fills one upload's folder, counting bytes and entries over all that it is given."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.notes: list[str] = []
        self._folder = folder
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries = count(1)

    def add(self, name: str, stream: IO[bytes]) -> None:
        suffix = archive_suffix(name)
        if suffix is None:
            self._keep(self._spool(stream), name)
            return
        try:
            entries = self._zip_entries(stream) if suffix == ".zip" else self._tar_entries(stream, suffix)
            spooled = [(_relative(path, name), self._spool(content)) for path, content in entries]
        except DimprobeError:
            raise
        except (*_DAMAGE, OSError) as error:
            # The decompressors' errors have no number; a full disk's has, and is not the user's doing.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            raise _bad(f"{name} is not a whole, readable archive ({error}). Pack it again.") from None
        self._keep_top_folder(name, spooled)

    def _keep_top_folder(self, archive: str, spooled: list[tuple[Path, Path]]) -> None:
        """A UD archive wraps its files in one folder, with drafts below. Others keep their data one folder down."""
        visible = [path for path, _ in spooled if not any(map(_is_hidden, path.parts))]
        if not visible:
            raise _bad(f"{archive} holds no files. Pack a dataset's files.")
        if 2 * sum(medium_of(path.name) is not None for path in visible) > len(visible):
            self._keep_tree(visible, spooled)
            return
        depth = min(len(path.parts) for path in visible)
        tops = {path.parent for path in visible if len(path.parts) == depth}
        if len(tops) > 1 and all(split_named(folder.name) for folder in tops):
            tops = {folder.parent for folder in tops}
        top, *others = sorted(tops)
        if others:
            raise _bad(f"{archive} holds several folders, such as {top} and {others[0]}. Pack one dataset.")
        data, left_out = set(data_in(top, visible).values()), []
        for path, spool in spooled:
            if path in data or (path.parent == top and not _is_hidden(path.name)):
                self._keep(spool, flat_name(top, path))
            else:
                left_out.append(path)
                spool.unlink()
        if left_out:
            self.notes.append(
                f"{archive}: left out {len(left_out)} that are hidden or not in its top folder, "
                f"such as {str(left_out[0])!r}."
            )

    def _keep_tree(self, visible: list[Path], spooled: list[tuple[Path, Path]]) -> None:
        """Pictures and recordings keep their folders, which name their classes or are named in a table."""
        top, kept = os.path.commonpath([path.parent for path in visible]), set(visible)
        for path, spool in spooled:
            if path in kept:
                self._keep(spool, *path.relative_to(top).parts)
            else:
                spool.unlink()

    def _zip_entries(self, stream: IO[bytes]) -> Entries:
        with zipfile.ZipFile(stream) as archive:
            for entry in archive.infolist():
                if stat.S_ISLNK(entry.external_attr >> 16):
                    raise _not_a_file(entry.filename)
                # zipfile expands the other methods in memory, with no bound.
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise _bad(f"{entry.filename!r} is compressed by an unusual method. Use zip's default.")
                if entry.is_dir():
                    self._count_entry()
                else:
                    yield entry.filename, archive.open(entry)

    def _tar_entries(self, stream: IO[bytes], suffix: str) -> Entries:
        expanded = _SmallReads(_TAR_FORMATS[suffix](stream), self._max_bytes + _ROOM_FOR_HEADERS)
        with tarfile.open(fileobj=expanded, mode="r:") as archive:
            for entry in archive:
                if entry.isdir():
                    self._count_entry()
                elif entry.isfile() and (content := archive.extractfile(entry)):
                    yield entry.name, content
                else:
                    raise _not_a_file(entry.name)
            # tarfile takes a cut-off or damaged header for the end, where a whole archive has zeros.
            ending = expanded.read(_PIECE_BYTES)
            if not ending or any(ending):
                raise tarfile.ReadError("it breaks off")

    def _count_entry(self) -> int:
        number = next(self._entries)
        if number > _MOST_ENTRIES:
            raise Refusal(413, f"An upload holds at most {_MOST_ENTRIES:,} files and folders.", field="files")
        return number

    def _spool(self, content: IO[bytes]) -> Path:
        """Counts what comes out, not what a header claims."""
        spool = self._folder / f".{self._count_entry()}"
        with spool.open("wb") as file:
            while piece := content.read(_PIECE_BYTES // 2):
                self._bytes += len(piece)
                if self._bytes > self._max_bytes:
                    raise Refusal(
                        413,
                        f"An upload unpacks to at most {self._max_bytes // 10**6} MB. Send less, or raise "
                        "DIMPROBE_MAX_UNPACKED_MB on the server.",
                        field="files",
                    )
                file.write(piece)
        return spool

    def _keep(self, spool: Path, *parts: str) -> None:
        for name in parts:
            if not _FILE_NAME.fullmatch(name) or len(name.encode()) > 200:
                raise _bad(
                    f"{name!r} cannot name a file here. Use at most 200 bytes, with no leading dot, slash or "
                    "control character."
                )
        if len(parts) > _DEEPEST:
            raise _bad(f"{parts[-1]} lies over {_DEEPEST} folders deep. Pack the dataset with fewer.")
        path = self._folder.joinpath(*parts)
        if path.exists() or any(folder.is_file() for folder in path.parents):
            raise _bad(f"The upload holds two files called {'/'.join(parts)}. Send each once.")
        path.parent.mkdir(parents=True, exist_ok=True)
        spool.rename(path)


class _SmallReads(io.RawIOBase):
    """A stream that limits the size of reads, since tarfile reads headers of any claimed size into memory."""

    def __init__(self, stream: IO[bytes], max_bytes: int) -> None:
        self._stream = stream
        self._max_bytes = max_bytes

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= _PIECE_BYTES or self.tell() > self._max_bytes:
            raise tarfile.ReadError("its headers are too large")
        return self._stream.read(size)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()


def _relative(name: str, archive: str) -> Path:
    path = Path(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise _bad(f"{name!r} in {archive} points outside the archive. Pack it from the dataset's folder.")
    return path


def _is_hidden(part: str) -> bool:
    return part.startswith(".") or part == "__MACOSX"


def _not_a_file(name: str) -> DimprobeError:
    return _bad(f"{name!r} in the archive is a link or a device. Pack plain files only.")


def _bad(message: str) -> DimprobeError:
    return DimprobeError(message, field="files")


class UploadForm(BaseModel):
    model_config = ConfigDict(extra="forbid")

    files: list[FileStorage] = Field(
        min_length=1,
        description="Files, whose names say which is which split, or a zip or tar archive of them.",
    )


class UploadOptions(Parameters):
    name: Name | None = None
    """What results call the dataset. Default: the first file's name."""


def uploads_blueprint(route: str, description: str) -> APIBlueprint:
    blueprint = api_blueprint(route, description)

    @blueprint.before_request
    def limit_size() -> None:
        request.max_content_length = limits().max_upload_mb * 10**6

    @blueprint.errorhandler(RequestEntityTooLarge)
    def too_large(_: RequestEntityTooLarge) -> Response:
        detail = (
            f"An upload holds at most {limits().max_upload_mb} MB and {MAX_UPLOAD_FILES} files. "
            "Compress it, or raise DIMPROBE_MAX_UPLOAD_MB on the server."
        )
        return problem(413, detail, "files")

    @blueprint.post("", responses={201: StoredUpload, **problems(400, 413, 507)})
    def upload(form: UploadForm, query: UploadOptions) -> Response:
        """Upload a dataset
        The same files always get the same id.
        """
        with staging(backend().scratch) as folder:
            unpacker = Unpacker(folder, limits().max_unpacked_mb * 10**6)
            for file in form.files:
                unpacker.add(file.filename or "", file.stream)
            stored = backend().uploads.add(folder, query.name or _default_name(form.files[0].filename))
        response = reply(StoredUpload(**stored.model_dump(), notes=tuple(unpacker.notes)), 201)
        response.headers["Location"] = url_for(".describe", id=stored.id)
        return response

    @blueprint.get("", responses={200: UploadPage})
    def list_uploads(query: Paging) -> Response:
        """List uploads"""
        uploads = backend().uploads.all()
        ids = [upload.id for upload in uploads]
        if query.cursor and query.cursor not in ids:
            raise DimprobeError(
                "This cursor is not from a page of uploads. Start again without it.", field="cursor"
            )
        start = ids.index(query.cursor) + 1 if query.cursor else 0
        stop = start + query.limit
        return reply(UploadPage(items=uploads[start:stop], next_cursor=ids[stop - 1] if ids[stop:] else None))

    @blueprint.get("/<id>", responses={200: Upload, **problems(404)})
    def describe(path: IdPath) -> Response:
        """See an upload's name and files"""
        return reply(backend().uploads.get(path.id))

    @blueprint.delete("/<id>", responses={200: Deletion, **problems(404, 409)})
    def remove(path: IdPath, query: DryRun) -> Response:
        """Delete an upload that no job names"""
        return deleting([backend().uploads.get(path.id).id], dry_run=query.dry_run)

    return blueprint


def _default_name(file_name: str) -> str:
    stem = file_name[: len(file_name) - len(archive_suffix(file_name) or "")]
    return "".join(filter(str.isprintable, stem))[:200] or "upload"


_PATIENCE_SECONDS = 2


def inspections_blueprint() -> APIBlueprint:
    blueprint = api_blueprint("/inspections", "What a dataset offers to probe, before any work is queued.")
    answer = json_content(blueprint, Inspection, "serialization")
    # One at a time, so that the other threads stay free for the other routes.
    turn = threading.Lock()

    @blueprint.post(
        "",
        responses={200: {"content": answer}, **problems(400, 413, 415, 429)},
        openapi_extensions=json_body(blueprint, CorpusSettings, {"dataset": "sample"}),
    )
    def inspect() -> Response:
        """Inspect a dataset
        Its splits, attributes and values, and which of them a probe would keep. Nothing is stored.
        """
        request = parse_settings(CorpusSettings, read_json())
        located = request.with_inputs(_locate)
        if not turn.acquire(timeout=_PATIENCE_SECONDS):
            raise Refusal(429, "Another dataset is being inspected. Try again in a moment.")
        try:
            _check_size(located)
            dataset = dataset_of(located, *data_of(located))
            if is_upload_id(request.dataset):
                dataset = replace(dataset, name=backend().uploads.get(request.dataset).name)
            return reply(inspect_dataset(dataset, eligibility_of(request)))
        finally:
            turn.release()

    return blueprint


def _locate(named: Input) -> str:
    backend().check_reference(named)
    if is_upload_id(named.text):
        return str(backend().uploads.path(named.text))
    return confined(named, backend().config.data_dirs)


def _check_size(request: CorpusSettings) -> None:
    elsewhere = "Run `dimprobe inspect` on your own machine"
    if pending_download(request.dataset):
        raise DimprobeError(
            f"This server has not downloaded {request.dataset}, and downloads only for a job. {elsewhere}.",
            field="dataset",
        )
    paths = []
    if not tables_of_media(request.dataset):
        paths = named_files(request.dataset) or paths_of(
            find_files(request.dataset, request.dev_file, request.test_file)
        )
    folder = folder_at(request.dataset) or (paths[0].parent if paths and may_name_files(paths[0]) else None)
    media = filter(Path.is_file, media_in(folder)) if folder else ()
    megabytes = limits().max_inspect_mb
    if (
        sum(path.stat().st_size for path in media)
        + sum(unpacked_size(path, megabytes * 10**6) for path in paths)
        > megabytes * 10**6
    ):
        raise Refusal(
            413,
            f"This route reads at most {megabytes} MB, unpacked. {elsewhere}, or raise DIMPROBE_MAX_INSPECT_MB "
            "on the server.",
            field="dataset",
        )
