"""Studies from TOML: a user's file, or one that ships with the package."""

import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from probing.errors import DimprobeError
from probing.settings import parse_settings
from probing.study.settings import StudySettings

_NAMED = resources.files("probing.study") / "named"


def study_names() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in _NAMED.iterdir() if file.name.endswith(".toml"))


def named_study(name: str) -> dict[str, Any]:
    """The request of a study that ships with the package. It never reads a user's file."""
    if name not in study_names():
        raise DimprobeError(f"No study is named {name!r}. The named studies are: {', '.join(study_names())}.")
    return tomllib.loads((_NAMED / f"{name}.toml").read_text(encoding="utf-8"))


def load_study(source: str | Path, overrides: Mapping[str, Any] | None = None) -> StudySettings:
    """A named study or a TOML file. Relative paths in it start at the working directory."""
    named = isinstance(source, str) and source in study_names()
    request = named_study(str(source)) if named else _read(Path(source).expanduser())
    return parse_settings(StudySettings, {**request, **(overrides or {})})


def _read(path: Path) -> dict[str, Any]:
    try:
        return {"name": path.stem, **tomllib.loads(path.read_text(encoding="utf-8-sig"))}
    except OSError as error:
        raise DimprobeError(
            f"Cannot read the study {path}: {error.strerror}. "
            f"Give a TOML file, or a named study: {', '.join(study_names())}."
        ) from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise DimprobeError(
            f'{path} is not valid TOML in UTF-8: {error}. A study looks like: treebanks = ["sample"]'
        ) from None
