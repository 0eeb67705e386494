"""A Hugging Face model's files, whether they come from the Hub or from a folder."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from probing.encoders.encoder import reading
from probing.encoders.hf import hub
from probing.encoders.naming import CHOICES, Source
from probing.errors import DimprobeError
from probing.io.disk import digest_of, file_digest
from probing.progress import Progress, no_progress

# A training folder also holds optimiser states and logs, which change no vector.
_MODEL_SUFFIXES = (".safetensors", ".json", ".txt", ".model", ".codes", ".spm")


@dataclass(frozen=True)
class Checkpoint:
    """Nothing is read or fetched until it is needed."""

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
            return hub.find_snapshot(self.name, self.branch)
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
        """What keys the cache. A folder's pickle is refused here, whatever the cache holds."""
        if self.source.path is not None:
            self.fetch_weights(no_progress)
        return self.revision

    def fetch_tokenizer(self) -> None:
        if self.source.path is None:
            hub.fetch_small_files(self.name, self.folder, hub.TOKENIZER_FILES)

    def optional_file(self, name: str) -> Path | None:
        if self.source.path is None:
            with suppress(DimprobeError):
                hub.fetch_small_files(self.name, self.folder, [name])
        return self.folder / name if (self.folder / name).is_file() else None

    def template_revision(self) -> str:
        """A hash of the chat template's own file, which `revision` has never covered."""
        with reading(self.name):
            return file_digest(file) if (file := self.optional_file("chat_template.jinja")) else ""

    def fetch_weights(self, progress: Progress) -> str:
        """Make sure that the weights are here and may be loaded, and return their file's name."""
        if self.source.path is None:
            hub.fetch_weights(self.name, self.folder, self.allow_pickle, progress)
        weights = hub.choose_weights(
            self.name, [path.name for path in self.folder.iterdir()], self.allow_pickle
        )
        hub.shards(self.folder / weights)
        return weights
