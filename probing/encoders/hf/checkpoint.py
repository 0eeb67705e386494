"""A Hugging Face model's files, whether they come from the Hub or from a folder."""

from dataclasses import dataclass
from pathlib import Path

from probing.encoders.hf import hub
from probing.encoders.hf.weights import choose_weights, shards
from probing.encoders.naming import CHOICES, Source
from probing.errors import DimprobeError
from probing.io.disk import digest_of, file_digest
from probing.progress import Progress

# A training folder also holds optimiser states and logs, which change no vector.
_MODEL_SUFFIXES = (".safetensors", ".json", ".txt", ".model", ".codes", ".spm")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    revision: str
    """The Hub's commit, or a hash of the folder's files."""
    from_hub: bool

    def fetch_tokenizer(self) -> None:
        if self.from_hub:
            hub.fetch_tokenizer(self.name, self.folder)

    def fetch_weights(self, allow_pickle: bool, progress: Progress) -> str:
        """Make sure that the weights are here and may be loaded, and return their file's name."""
        if self.from_hub:
            hub.fetch_weights(self.name, self.folder, allow_pickle, progress)
        weights = choose_weights(self.name, [path.name for path in self.folder.iterdir()], allow_pickle)
        shards(self.folder / weights)
        return weights


def find_checkpoint(source: Source, revision: str | None) -> Checkpoint:
    if source.path is None:
        if Path(source.name, "config.json").exists():
            raise DimprobeError(
                f"{source.name!r} is spelt like a Hugging Face name, but is also a folder here. Write "
                f"./{source.name} for the folder, or work in another folder to use the Hub's model.",
                field="model",
            )
        snapshot = hub.find_snapshot(source.name, revision)
        return Checkpoint(source.name, snapshot, snapshot.name, from_hub=True)
    if not (source.path / "config.json").is_file():
        problem = "is not a folder with a config.json" if source.path.exists() else "does not exist"
        raise DimprobeError(f"{source.path} {problem}. {CHOICES}", field="model")
    digests = {
        path.name: file_digest(path)
        for path in source.path.iterdir()
        if path.is_file() and (path.suffix in _MODEL_SUFFIXES or path.name.startswith("pytorch_model"))
    }
    return Checkpoint(source.name, source.path, digest_of(digests), from_hub=False)
