"""A Hugging Face model's files, from a folder or the Hub, of which only those that we load are fetched.

transformers is given the snapshot's folder, never the name: it would prefer a local folder of that name, and would
ask the Hub about each optional file on every load.
"""

import io
import json
import re
import threading
from collections.abc import Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils.tqdm import tqdm

from probing.encoders.encoder import reading
from probing.encoders.naming import CHOICES, Source
from probing.errors import DimprobeError
from probing.io.disk import digest_of, file_digest, remembered
from probing.io.downloads import Repository, UnreachableError
from probing.progress import Progress, no_progress

SAFE = ("model.safetensors", "model.safetensors.index.json")
PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
SMALL_FILES = (
    *(f"*{stem}*.{suffix}" for stem in ("token", "vocab", "merges") for suffix in ("json", "txt")),
    "*.model",
    "*.codes",
    "*.spm",
    "chat_template.jinja",
    "generation_config.json",
    "*processor_config.json",
)


class _Silent(tqdm):
    def __init__(self, *iterable: Any, **options: Any) -> None:
        super().__init__(*iterable, total=options.get("total"), file=io.StringIO())


def choose_weights(model: str, files: Collection[str], allow_pickle: bool) -> str:
    """The file of weights, or the index of their shards."""
    found = next((name for name in (*SAFE, *PICKLED) if name in files), None)
    if found is None:
        raise DimprobeError(
            f"{model} has no PyTorch weights: none of {', '.join((*SAFE, *PICKLED))}.", field="model"
        )
    if found in PICKLED and not allow_pickle:
        raise DimprobeError(
            f"{model} has only pickled weights ({found}), and loading a pickle can run code. Convert them to "
            "safetensors with save_pretrained, or, if you trust them, use `dimprobe run --allow-pickle`.",
            field="model",
        )
    return found


def shards(weights: Path) -> list[str]:
    """The names of the files behind `weights`: itself, or those that it indexes."""
    if not weights.name.endswith(".index.json"):
        return [weights.name]
    try:
        names = sorted({str(name) for name in json.loads(weights.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DimprobeError(
            f"{weights} is not an index of weights. Save the model again.", field="model"
        ) from None
    # transformers opens whatever an index names, and unpickles it unless it ends in .safetensors.
    suffix = Path(weights.name.removesuffix(".index.json")).suffix
    if strays := [name for name in names if Path(name).name != name or not name.endswith(suffix)]:
        raise DimprobeError(
            f"{weights} names {strays[0]!r}, which is not a {suffix} file beside it. Save the model again.",
            field="model",
        )
    return names


def has_weights(folder: Path, names: Collection[str]) -> bool:
    """Whether one of these files is in the folder, with all its shards."""
    present = (folder / name for name in names if (folder / name).is_file())
    return any(all((folder / shard).is_file() for shard in shards(weights)) for weights in present)


def address(name: str) -> str:
    return _repository(name, None).url


def is_downloaded(name: str, revision: str | None) -> bool:
    folder = _known_snapshot(name, revision)
    return folder is not None and has_weights(folder, SAFE + PICKLED)


def find_snapshot(name: str, revision: str | None) -> Path:
    """The snapshot folder of this revision. A revision that was seen before costs no network call."""
    if folder := _known_snapshot(name, revision):
        return folder
    # Asked first, since a download retries a dead host for a long time before it gives up.
    url = huggingface_hub.hf_hub_url(name, "config.json", revision=revision)
    _repository(name, revision).ask(
        huggingface_hub.get_hf_file_metadata, url, timeout=constants.HF_HUB_ETAG_TIMEOUT
    )
    return _download(name, revision, "config.json").parent


def fetch_small_files(name: str, snapshot: Path) -> None:
    """Fetch the tokenizer and the other small files. With no network, those that are here must do."""
    hub = _repository(name, snapshot.name)
    with suppress(UnreachableError):
        for file in remembered(["files", name, snapshot.name], lambda: list(hub.listing()[1])):
            if (
                "/" not in file
                and any(fnmatch(file, each) for each in SMALL_FILES)
                and not (snapshot / file).exists()
            ):
                _download(name, snapshot.name, file)


def fetch_weights(name: str, snapshot: Path, allow_pickle: bool, progress: Progress) -> None:
    if has_weights(snapshot, SAFE + PICKLED if allow_pickle else SAFE):
        return
    weights = choose_weights(name, _repository(name, snapshot.name).listing()[1], allow_pickle)
    _download_reporting(name, snapshot.name, weights, progress)
    for file in shards(snapshot / weights):
        _download_reporting(name, snapshot.name, file, progress)


def _download_reporting(name: str, commit: str, file: str, progress: Progress) -> None:
    """Download in a daemon thread, so that `progress` can raise to stop the wait.

    `snapshot_download` would not do for weights: a cancelled job could not exit until its threads had finished.
    """
    counts = {"done": 0, "total": 0}
    outcome: Future[Path] = Future()

    class Counter(_Silent):
        def __init__(self, *, total: int | None = None, initial: int = 0, **_: object) -> None:
            super().__init__()
            counts.update(done=initial, total=total or 0)

        def update(self, n: float | None = 1) -> None:
            counts["done"] += int(n or 0)

    def work() -> None:
        try:
            outcome.set_result(_download(name, commit, file, Counter))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    while not wait([outcome], timeout=0.25).done:
        progress("downloading the model", counts["done"], max(counts["total"], counts["done"] + 1))
    size = outcome.result().stat().st_size
    progress("downloading the model", size, size)


def _known_snapshot(name: str, revision: str | None) -> Path | None:
    if revision is not None and (revision.startswith("/") or ".." in revision):
        raise DimprobeError(f"{revision!r} is not a branch, a tag or a commit.", field="revision")
    with _repository(name, revision).explained():
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None


def _download(name: str, revision: str | None, file: str, bar: type[_Silent] = _Silent) -> Path:
    return _repository(name, revision).download(file, revision, tqdm_class=bar)


def _repository(name: str, revision: str | None) -> Repository:
    return Repository(name, "transformers model", revision, _other_models)


def _other_models() -> str:
    snapshots = Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/*/config.json")
    known = sorted({path.parents[2].name.removeprefix("models--").replace("--", "/") for path in snapshots})
    return CHOICES + (f" Already downloaded: {', '.join(known[:20])}." if known else "")


# Gemma 2 is run with its soft cap, and Mistral with its corrected tokenizer. A cache may hold vectors from without.
_CORRECTED = re.compile(r'"attn_logit_softcapping": *\d|"model_type": *"(mistral|ministral|pixtral)')
# A training folder also holds optimiser states and logs, which change no vector.
_MODEL_SUFFIXES = (".safetensors", ".json", ".txt", ".model", ".codes", ".spm")


@dataclass(frozen=True)
class Checkpoint:
    """A model's files. Nothing is read or fetched until it is needed."""

    source: Source
    branch: str | None = None
    allow_pickle: bool = False

    @property
    def name(self) -> str:
        return self.source.name

    @cached_property
    def folder(self) -> Path:
        if (path := self.source.path) is None:
            if Path(self.name, "config.json").exists():
                raise DimprobeError(
                    f"{self.name!r} is spelt like a Hugging Face name, but is also a folder here. Write "
                    f"./{self.name} for the folder, or work in another folder to use the Hub's model.",
                    field="model",
                )
            return find_snapshot(self.name, self.branch)
        if not (path / "config.json").is_file():
            problem = "is not a folder with a config.json" if path.exists() else "does not exist"
            raise DimprobeError(f"{path} {problem}. {CHOICES}", field="model")
        return path

    @cached_property
    def revision(self) -> str:
        """The Hub's commit, or a hash of the folder's files."""
        with reading(self.name):
            if self.source.path is None:
                return self.folder.name
            files = (path for path in self.folder.iterdir() if path.is_file())
            return digest_of(
                {
                    path.name: file_digest(path)
                    for path in files
                    if path.suffix in _MODEL_SUFFIXES or path.name.startswith("pytorch_model")
                }
            )

    def fingerprint(self) -> str:
        """The model's part of the cache's key.

        Pickled weights in a folder are refused here, even if their vectors are cached.
        """
        if self.source.path is not None:
            self.fetch_weights(no_progress)
        with reading(self.name):
            config = (self.folder / "config.json").read_text(errors="replace")
        return f"{self.revision} corrected" if _CORRECTED.search(config) else self.revision

    def fetch_tokenizer(self) -> None:
        if self.source.path is None:
            fetch_small_files(self.name, self.folder)

    def template_revision(self) -> str:
        """A hash of the chat template's own file, which `revision` does not cover."""
        self.fetch_tokenizer()
        with reading(self.name):
            return file_digest(file) if (file := self.folder / "chat_template.jinja").is_file() else ""

    def fetch_weights(self, progress: Progress) -> str:
        """Make sure that the weights are here and may be loaded, and return their file's name."""
        if self.source.path is None:
            fetch_weights(self.name, self.folder, self.allow_pickle, progress)
        weights = choose_weights(self.name, [path.name for path in self.folder.iterdir()], self.allow_pickle)
        shards(self.folder / weights)
        return weights
