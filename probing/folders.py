"""Where dimprobe keeps things."""

import os
from pathlib import Path

import platformdirs


def home_folder() -> Path:
    """All state worth a backup: the job table, MLflow's store, uploads and artifacts."""
    return _from_environment("DIMPROBE_HOME") or platformdirs.user_data_path("dimprobe")


def cache_folder() -> Path:
    """Vectors and downloads, which can be made again."""
    if cache := _from_environment("DIMPROBE_CACHE"):
        return cache
    if home := _from_environment("DIMPROBE_HOME"):
        return home / "cache"
    return platformdirs.user_cache_path("dimprobe")


def _from_environment(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value).expanduser().absolute() if value else None
