"""HTTP to the API: the token, retries, errors, and uploading the local files that a request names."""

import json
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import requests
import tenacity
from pydantic import BaseModel, ValidationError
from urllib3.fields import format_multipart_header_param

from probing.data.reading import read_table_files
from probing.data.sources import dataset_name, find_files, flat_name, paths_of, unread_files
from probing.data.tables.files import has_files, may_name_files, with_files, write_with_files
from probing.data.tables.formats import Tables, tables_in_memory
from probing.data.tables.layouts import tables_by_name
from probing.data.tables.roles import Choices
from probing.encoders.naming import anchored, as_typed, parse_source
from probing.encoders.sae.files import sae_as_typed, sae_upload
from probing.errors import DimprobeError
from probing.progress import Progress, no_progress
from probing.schema.fields import Input, Role, Settings
from probing.studies.request import FOLDER_NAME, ModelEntry, StudySettings
from service.documents import API_PREFIX, Problem, StoredUpload
from service.terminal import show_progress
from tasks.config import ApiAccess
from tasks.network import session_for
from tasks.storage.inputs import upload_id_of

DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUTS = (10, 300)  # to connect, to answer
_BUSY = (429, 502, 503, 504)
_BROKEN = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)

Document = TypeVar("Document", bound=BaseModel)


class ServiceError(DimprobeError):
    """The API refused a request, or could not be reached, in which case `status` is None."""

    def __init__(self, message: str, *, status: int | None = None, field: str | None = None) -> None:
        super().__init__(message, field=field)
        self.status = status


class Connection:
    """Every request that the client makes is safe to repeat, so all are retried alike."""

    def __init__(self, url: str | None, token: str | None, retry_for: float, *, quiet: bool) -> None:
        self._quiet = quiet
        self._access = ApiAccess(token=token) if token else ApiAccess()
        self.url = (url or self._access.url or DEFAULT_URL).rstrip("/")
        if not self.url.startswith(("http://", "https://")):
            raise ServiceError(f"{self.url!r} is not an address of the API. Give one like {DEFAULT_URL}.")
        self.retry_for = retry_for
        self._session = session_for(self.url)
        # As `auth`, so that a ~/.netrc entry does not replace it.
        self._session.auth = self._authorise
        self._has_answered = False

    def progress(self) -> AbstractContextManager[Progress]:
        return nullcontext(no_progress) if self._quiet else show_progress()

    def document(self, model: type[Document], method: str, route: str, **options: Any) -> Document:
        response = self.request(method, route, **options)
        try:
            return model.model_validate_json(response.content)
        except ValidationError:
            raise ServiceError(
                f"{response.url} did not answer as dimprobe's API does. Check the address, "
                "and that the server and this client are of the same version.",
                status=response.status_code,
            ) from None

    def request(self, method: str, route: str, **options: Any) -> requests.Response:
        failures: list[float] = []

        def is_out_of_patience(state: tenacity.RetryCallState) -> bool:
            # Counted from the first failure, since an upload can take long before it breaks.
            failures.append(time.monotonic())
            # A server that has never answered is more likely a wrong address than a restart.
            patience = self.retry_for if self._has_answered else min(self.retry_for, 3)
            return failures[-1] - failures[0] + state.upcoming_sleep > patience

        try:
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception(_may_pass),
                wait=tenacity.wait_exponential(0.25, max=4),
                stop=is_out_of_patience,
                reraise=True,
            )(self._send, method, f"{self.url}{API_PREFIX}{route}", options)
        except _BROKEN:
            raise ServiceError(
                f"Cannot reach the API at {self.url}. Start it with `dimprobe serve`, "
                "or set DIMPROBE_URL to its address."
            ) from None
        except requests.RequestException as error:
            raise ServiceError(f"Cannot send a request to {self.url}: {error}") from None

    def _send(self, method: str, url: str, options: dict[str, Any]) -> requests.Response:
        try:
            response = self._session.request(method, url, timeout=_TIMEOUTS, **options)
        except requests.exceptions.SSLError as error:
            raise ServiceError(f"No secure connection to {self.url}: {error}") from None
        self._has_answered = True
        if not response.ok:
            raise _refusal(response)
        return response

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        # Looked up each time, since a server's first start may come after this client was made.
        token = (self._access.token_for(self.url) or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise ServiceError("The token holds characters that no token has. Check DIMPROBE_TOKEN.")
        if token:
            request.headers["Authorization"] = f"Bearer {token}"
        return request


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, _BROKEN) or (isinstance(error, ServiceError) and error.status in _BUSY)


def _refusal(response: requests.Response) -> ServiceError:
    try:
        problem = Problem.model_validate_json(response.content)
    except ValidationError:
        message = f"{response.url} answered {response.status_code} {response.reason}, and not as dimprobe's API does."
        return ServiceError(message, status=response.status_code)
    return ServiceError(problem.detail, status=response.status_code, field=problem.field)


_PIECE_BYTES = 1 << 20


class Uploader:
    """Whatever does not exist on this machine is left as it is, for the server to find."""

    def __init__(self, connection: Connection, progress: Progress) -> None:
        self._connection = connection
        self._progress = progress

    def upload(self, location: str) -> StoredUpload:
        """A dataset's folder, an archive, or any one file."""
        path = Path(os.path.expanduser(location))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
        if tables := tables_by_name(str(path.absolute())):
            return self._upload_tables(tables, dataset_name(location))
        by_split = find_files(str(path.absolute()))
        if any(map(may_name_files, paths_of(by_split))):
            tables = read_table_files(by_split, Choices(), no_progress)
            if has_files(tables):
                return self._upload_tables(tables, dataset_name(location))
        # The unread ones go too, so that the result says that they were not read.
        paths = [*paths_of(by_split), *unread_files(location, by_split)]
        if not path.is_dir():
            return self._store({each.name: each for each in paths}, None)
        files = {flat_name(path.absolute(), each.absolute()): each for each in paths}
        return self._store(files, dataset_name(location))

    def _sae(self, location: str, settings: Settings) -> str:
        """Of a folder of several, only those that the request reads."""
        if not _is_here(location):
            return location
        asked = settings.model_dump(include={"layers", "joint", "site"})
        with sae_upload(
            sae_as_typed(location),
            asked.get("layers", "last"),
            joint=asked.get("joint", False),
            site=asked.get("site"),
        ) as (files, name):
            return self._store(files, name).id

    def _store(self, files: dict[str, Path], name: str | None) -> StoredUpload:
        try:
            return self._connection.document(StoredUpload, "GET", f"/datasets/{upload_id_of(files)}")
        except ServiceError as error:
            if error.status != 404:
                raise
        except OSError as error:
            raise DimprobeError(f"Cannot read {error.filename}: {error.strerror}.") from None
        form = _Form(files, self._progress)
        return self._connection.document(
            StoredUpload,
            "POST",
            "/datasets",
            params={"name": name[:200]} if name else {},
            headers={"Content-Type": f"multipart/form-data; boundary={form.boundary}"},
            data=form,
        )

    def upload_from_memory(self, data: Any) -> StoredUpload:
        """A DataFrame or a Hugging Face dataset."""
        return self._upload_tables(tables_in_memory(data), type(data).__name__)

    def _upload_tables(self, tables: Tables, name: str) -> StoredUpload:
        """Sent as a file for each split: JSON, or Parquet that holds any pictures or recordings."""
        is_media = has_files(tables)
        if is_media:
            tables, _ = with_files(tables, Choices(prefers_text=lambda: False))
        with tempfile.TemporaryDirectory() as scratch:
            paths = [Path(scratch, split + (".parquet" if is_media else ".json")) for split in tables]
            for path, parts in zip(paths, tables.values(), strict=True):
                rows = [row for table in parts for row in table.records()]
                if is_media:
                    write_with_files(rows, path)
                else:
                    path.write_text(json.dumps(rows, default=str), encoding="utf-8")
            return self._store({path.name: path for path in paths}, name)

    def with_uploads(self, settings: Settings) -> Settings:
        settings = settings.with_inputs(
            lambda named: self._sae(named.text, settings) if named.role is Role.SAE else named.text
        )
        if isinstance(settings, StudySettings):
            return self._study(settings)
        return settings.with_inputs(self._send)

    def _send(self, named: Input) -> str:
        if named.role in (Role.DATASET, Role.FILE) and _is_here(named.text):
            return self.upload(named.text).id
        return self._model(named.text) if named.role is Role.MODEL else named.text

    def _study(self, study: StudySettings) -> StudySettings:
        # A model named after each dataset's folder is on the server, and needs those folders' names.
        keep_places = any(FOLDER_NAME.search(entry.model) for entry in study.models)
        places = [study.ud_folder] if study.ud_folder else [entry.dataset for entry in study.datasets]
        if not keep_places and any(map(_is_here, places)):
            study = study.located().with_inputs(self._send)
        return study.model_copy(update={"models": [self._study_model(entry) for entry in study.models]})

    def _study_model(self, entry: ModelEntry) -> ModelEntry:
        if "{" in entry.model or (sent := self._model(entry.model)) == entry.model:
            return entry
        return entry.model_copy(update={"name": entry.name or Path(entry.model).name[:200], "model": sent})

    def _model(self, model: str) -> str:
        """A file of vectors is sent. A model's folder must be one that the server has too."""
        source = parse_source(as_typed(model))
        if source.path is None or not _is_here(str(source.path)):
            return model
        return self.upload(str(source.path)).id if source.path.is_file() else anchored(model)


def explain_missing_path(refusal: ServiceError, request: dict[str, Any]) -> ServiceError:
    """To the server, a mistyped local path is only a path that it may not read."""
    named = request.get(refusal.field or "")
    is_missing = isinstance(named, str) and not _is_here(named.removeprefix("tagger:"))
    if not (is_missing and "DIMPROBE_DATA_DIRS" in str(refusal)):
        return refusal
    message = f"There is nothing on this machine to upload at {named}. The server says: {refusal}"
    return ServiceError(message, status=refusal.status, field=refusal.field)


def _is_here(location: str) -> bool:
    return os.path.exists(os.path.expanduser(location))  # noqa: PTH110, PTH111 (these never raise)


class _Form:
    """A multipart body that is read from disk as it is sent, and anew for each attempt."""

    def __init__(self, files: dict[str, Path], progress: Progress) -> None:
        self.boundary = uuid.uuid4().hex
        self._progress = progress
        self._parts: list[bytes | Path] = []
        for name, path in files.items():
            disposition = f'form-data; name="files"; {format_multipart_header_param("filename", name)}'
            head = f"--{self.boundary}\r\nContent-Disposition: {disposition}\r\n\r\n"
            self._parts += [head.encode(), path, b"\r\n"]
        self._parts.append(f"--{self.boundary}--\r\n".encode())

    def __len__(self) -> int:
        return sum(len(part) if isinstance(part, bytes) else part.stat().st_size for part in self._parts)

    def __iter__(self) -> Iterator[bytes]:
        sent, total = 0, len(self)
        for part in self._parts:
            for piece in [part] if isinstance(part, bytes) else _pieces(part):
                yield piece
                sent += len(piece)
                self._progress("uploading", sent, total)


def _pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_PIECE_BYTES), b"")
