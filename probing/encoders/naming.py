"""What a request's `model` string refers to. The API imports this, so it must not load torch.

The spelling alone decides, never what happens to be on disk, so the API and a worker in another folder cannot
disagree about whether a request reads a path.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from probing.errors import DimprobeError
from probing.io.disk import Environment, cache_folder

SourceType = Literal["transformer", "fasttext", "word_list", "array", "neurox", "tagger"]


CHOICES = (
    "A model is a Hugging Face name (google-bert/bert-base-cased) or folder (./my-model), fasttext:LANG, "
    "static vectors (.bin, .vec, .txt), precomputed vectors (.npy, .safetensors, .hdf5, .h5, .json, "
    ".jsonl), or tagger:FOLDER."
)

_TYPE_OF_SUFFIX: dict[str, SourceType] = {
    ".bin": "fasttext",
    ".bin.gz": "fasttext",
    ".vec": "word_list",
    ".vec.gz": "word_list",
    ".txt": "word_list",
    ".txt.gz": "word_list",
    ".npy": "array",
    ".safetensors": "array",
    ".h5": "neurox",
    ".hdf5": "neurox",
    ".json": "neurox",
    ".jsonl": "neurox",
}
_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


@dataclass(frozen=True)
class Source:
    kind: SourceType
    name: str
    """The Hub name, the language of `fasttext:LANG`, or the path as it was written."""
    path: Path | None = None
    """The file or folder that it reads, or None for one that is fetched by name."""

    @property
    def uses_gpu(self) -> bool:
        return self.kind in ("transformer", "tagger")

    @property
    def on_hub(self) -> bool:
        return self.kind == "transformer" and self.path is None


def parse_source(model: str) -> Source:
    if model.startswith("tagger:"):
        folder = model.removeprefix("tagger:")
        return Source("tagger", folder, _absolute(folder))
    if model.startswith("fasttext:"):
        language = model.removeprefix("fasttext:")
        if not re.fullmatch("[a-z]{2,3}", language):
            raise DimprobeError(
                f"{model!r} names no language. Use a code of two or three small letters, as in fasttext:lt.",
                field="model",
            )
        return Source("fasttext", language)
    for suffix, kind in _TYPE_OF_SUFFIX.items():
        if model.lower().endswith(suffix):
            return Source(kind, model, _absolute(model))
    return Source("transformer", model, None if _HUB_NAME.fullmatch(model) else _absolute(model))


def anchored(model: str) -> str:
    """The model as typed in a shell, spelt so that it means the same from any working folder.

    As in transformers, a folder that exists wins over a Hub model of the same name.
    """
    source = parse_source(model)
    if source.kind == "tagger":
        return f"tagger:{source.path}"
    if source.on_hub and Path(model).is_dir():
        return str(_absolute(model))
    return str(source.path or model)


def as_typed(model: str) -> str:
    """The model as it was typed, or its absolute path if it is a folder that would be taken for a Hugging Face name."""
    if os.path.isfile(model) and parse_source(model).kind == "transformer":  # noqa: PTH113 (never raises)
        raise DimprobeError(
            f"{model} is a kind of file that dimprobe does not read. Save the vectors with numpy.save. {CHOICES}",
            field="model",
        )
    return anchored(model) if os.path.isdir(model) else model  # noqa: PTH112 (never raises)


def fasttext_file(language: str) -> Path:
    """Where the official vectors of a language are kept."""
    return cache_folder() / "fasttext" / f"cc.{language}.300.bin"


def fasttext_url(language: str) -> str:
    return f"{Environment().fasttext_url.rstrip('/')}/{fasttext_file(language).name}.gz"


def _absolute(text: str) -> Path:
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError:
        raise DimprobeError(f"{text!r} names a home folder that does not exist.", field="model") from None
