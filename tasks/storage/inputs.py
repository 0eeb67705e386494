"""What a request may name: uploads, each named by its content, and the paths that the service may read."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from probing.data.sources import SAMPLE, remote_dataset
from probing.encoders.naming import parse_source
from probing.encoders.sae.files import is_repository
from probing.errors import DimprobeError, blaming
from probing.schema.fields import Input, Role
from probing.tagger.card import CARD_FILE, read_card
from tasks.job import NotFoundError, is_job_id, stands_for_job
from tasks.storage.artifacts import files_under, staging

MANIFEST = "upload.json"


class Upload(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    id: str
    name: str
    """What results call it: the name under which this content first came."""
    files: dict[str, int]
    """Each file's size in bytes."""
    created_at: datetime


def is_upload_id(text: str) -> bool:
    return re.fullmatch(r"upload-[0-9a-f]{32}", text) is not None


def upload_id_of(files: Mapping[str, Path]) -> str:
    """An upload's id: a hash of its files' content and their names, which say which file is which split."""
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        with path.open("rb") as file:
            digest.update(name.encode() + b"\0" + hashlib.file_digest(file, "sha256").digest())
    return f"upload-{digest.hexdigest()[:32]}"


def read_upload(folder: Path) -> tuple[Upload, Path]:
    """An upload's description and its content: the folder of its files, or the file if it has one."""
    try:
        upload = Upload.model_validate_json((folder / MANIFEST).read_bytes())
    except ValidationError:
        raise DimprobeError(
            f"The record of {folder.name} is damaged, or from a newer dimprobe. "
            "Upgrade, or delete its folder and upload it again."
        ) from None
    content = folder / "files"
    return upload, content / next(iter(upload.files)) if len(upload.files) == 1 else content


class UploadStore:
    def __init__(self, home: Path) -> None:
        self._root = home / "uploads"

    def add(self, folder: Path, name: str) -> Upload:
        """Move a staged folder's files into the store, unless it has them already."""
        files = files_under(folder)
        if not files:
            raise DimprobeError("The upload holds no files. Send a dataset's files.")
        upload = Upload(
            id=upload_id_of(files),
            name=name,
            files={file_name: path.stat().st_size for file_name, path in files.items()},
            created_at=datetime.now(UTC),
        )
        self._root.mkdir(exist_ok=True)
        with staging(folder.parent) as draft:
            folder.rename(draft / "files")
            (draft / MANIFEST).write_text(upload.model_dump_json(), encoding="utf-8")
            try:
                draft.rename(self._root / upload.id)
            except OSError:
                if not (self._root / upload.id).is_dir():
                    raise
        return self.get(upload.id)

    def folder(self, upload_id: str) -> Path:
        if not (is_upload_id(upload_id) and (self._root / upload_id).is_dir()):
            raise NotFoundError(
                f"There is no upload {upload_id!r}. Upload the dataset, and use the id you get."
            )
        return self._root / upload_id

    def get(self, upload_id: str) -> Upload:
        return read_upload(self.folder(upload_id))[0]

    def name_of(self, text: str) -> str:
        """An upload's name in place of its id. Any other text stays, as does the id of one that is gone."""
        with suppress(DimprobeError, FileNotFoundError):
            return self.get(text).name
        return text

    def path(self, upload_id: str) -> Path:
        """What a request that names this upload reads."""
        return read_upload(self.folder(upload_id))[1]

    def all(self) -> list[Upload]:
        """Every upload, newest first."""
        uploads = [self.get(folder.name) for folder in self._root.glob("upload-*")]
        return sorted(uploads, key=lambda upload: (upload.created_at, upload.id), reverse=True)


_TAGGER = "tagger:"
_MOST_FILES = 20_000


def reference(named: Input) -> str | None:
    """The id of the upload or the job that this input names, if it names one."""
    if named.role in (Role.DATASET, Role.FILE, Role.MODEL, Role.SAE) and is_upload_id(named.text):
        return named.text
    if (named.role is Role.RESULT or _is_tagger(named)) and is_job_id(_location(named)):
        return _location(named)
    return None


def with_whole_id(named: Input, find: Callable[[str], str]) -> str:
    """The input, with the job's id in place of the start of one. `find` looks the start up."""
    start = _location(named)
    is_short = (
        (named.role is Role.RESULT or _is_tagger(named)) and stands_for_job(start) and not is_job_id(start)
    )
    return named.text.removesuffix(start) + find(start) if is_short else named.text


def named_path(named: Input) -> Path | None:
    """The path that this input names. Only spelling decides, so that every machine agrees."""
    if named.role is Role.MODEL_PATTERN or reference(named):
        return None
    if named.role is Role.DATASET and (named.text == SAMPLE or remote_dataset(named.text)):
        return None
    if named.role is Role.SAE and is_repository(named.text):
        return None
    with blaming(named.field, ("model", None)):
        if named.role is Role.MODEL and parse_source(named.text).path is None:
            return None
    return Path(os.path.expanduser(_location(named)))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def pointing_at(named: Input, path: Path) -> str:
    """The text that makes this input name `path`."""
    return f"{_TAGGER}{path}" if named.role is Role.MODEL and _is_tagger(named) else str(path)


def confined(named: Input, data_dirs: Sequence[Path], within: Sequence[Path] = ()) -> str:
    """The input with any path made absolute, or an error if it leads outside `data_dirs`.

    A relative path is looked for in each data folder, then in the working folder. `within` are the taggers
    that led here, each naming the next as its encoder.
    """
    if re.match(r"[a-z][a-z0-9+.-]*://", _location(named), re.IGNORECASE):
        raise DimprobeError(
            f"{named.field} is a URL, and the service fetches none. Upload the files, or name a path on the server.",
            field=named.field,
        )
    path = named_path(named)
    if path is None:
        return named.text
    if not data_dirs:
        raise DimprobeError(
            f"{named.text} is a path, but this service reads no paths. {_instead(named)}, "
            "or start the service with DIMPROBE_DATA_DIRS.",
            field=named.field,
        )
    candidates = [folder / path for folder in (*data_dirs, Path.cwd())]
    allowed = [candidate for candidate in candidates if _is_inside(candidate, data_dirs)]
    if not allowed:
        # The message is the same whether or not the path exists, so that nobody can map the disk from outside.
        raise DimprobeError(
            f"{named.text} is outside the folders that this service may read "
            f"(DIMPROBE_DATA_DIRS): {', '.join(map(str, data_dirs))}. {_instead(named)}, or name a path inside them.",
            field=named.field,
        )
    path = next(filter(os.path.exists, allowed), allowed[0])
    # Of a folder of treebanks only some are read, and each of those is checked as a treebank.
    if named.role is not Role.FOLDER:
        _check_contents(named, path, data_dirs)
    if _is_tagger(named) and path not in within:
        _check_encoder(named, path, data_dirs, (*within, path))
    return pointing_at(named, path)


def contents(path: Path) -> Iterator[Path]:
    """Everything under a folder, through links too, each folder once."""
    seen = set()
    for folder, subfolders, files in os.walk(path, followlinks=True):
        seen.add(os.path.realpath(folder))
        yield from (Path(folder, name) for name in (*subfolders, *files))
        unseen = [name for name in subfolders if os.path.realpath(Path(folder, name)) not in seen]
        subfolders[:] = [name for name in unseen if name != ".git"]


def _check_contents(named: Input, path: Path, data_dirs: Sequence[Path]) -> None:
    for count, entry in enumerate(islice(contents(path), _MOST_FILES + 1)):
        if count == _MOST_FILES:
            raise DimprobeError(
                f"{path} holds over {_MOST_FILES} files. Name the {named.role}'s own folder.",
                field=named.field,
            )
        if os.path.islink(entry) and not _is_inside(entry, data_dirs):  # noqa: PTH114 (never raises)
            raise DimprobeError(
                f"{entry} is a link to somewhere outside DIMPROBE_DATA_DIRS. Put the file itself there, "
                "or add the link's target to the setting.",
                field=named.field,
            )


def _check_encoder(named: Input, folder: Path, data_dirs: Sequence[Path], within: Sequence[Path]) -> None:
    """Check the frozen encoder that a tagger's folder names, since it is read along with it."""
    if not os.path.isfile(folder / CARD_FILE):  # noqa: PTH113 (never raises)
        return
    if encoder := read_card(folder, field=named.field).design.encoder:
        inner = Input(named.field, encoder, Role.MODEL)
        if (path := named_path(inner)) and not path.is_absolute():
            raise DimprobeError(
                f"The tagger at {folder} names its encoder by the relative path {encoder}. "
                f"Make it absolute in {CARD_FILE}.",
                field=named.field,
            )
        confined(inner, data_dirs, within)


def _is_tagger(named: Input) -> bool:
    return named.role is Role.TAGGER or (named.role is Role.MODEL and named.text.startswith(_TAGGER))


def _is_inside(path: Path, data_dirs: Sequence[Path]) -> bool:
    real = Path(os.path.realpath(path))
    return any(real.is_relative_to(folder) for folder in data_dirs)


def _location(named: Input) -> str:
    return named.text.removeprefix(_TAGGER) if named.role is Role.MODEL else named.text


def _instead(named: Input) -> str:
    return {
        Role.DATASET: f"Use an upload's id, a UD name such as UD_Turkish-IMST, hf:OWNER/NAME, or {SAMPLE}",
        Role.FILE: "Use an upload's id",
        Role.FOLDER: "Leave it out",
        Role.MODEL: "Use an upload's id, a Hugging Face name, fasttext:LANG or tagger:JOB_ID",
        Role.SAE: "Use an upload's id or a Hugging Face repository",
        Role.RESULT: "Use the id of the probe's job",
        Role.TAGGER: "Use the id of the job that trained the tagger",
    }[named.role]
