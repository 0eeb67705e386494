"""What dimprobe reads from the environment."""

from pathlib import Path
from typing import Annotated, Any

import platformdirs
from pydantic import AfterValidator, PositiveFloat, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from probing.errors import DimprobeError

Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Variables(BaseSettings):
    """A field is read from DIMPROBE_FIELD. Empty counts as unset, which is what compose makes of a missing one."""

    model_config = SettingsConfigDict(
        env_prefix="DIMPROBE_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            fault = error.errors()[0]
            # Without the value, which may hold a password.
            reason = fault["msg"].removeprefix("Value error, ").replace("Input", "it")
            raise DimprobeError(
                f"DIMPROBE_{str(fault['loc'][0]).upper()}: {reason}. Correct or unset it."
            ) from None


class Environment(Variables):
    home: Folder | None = None
    cache: Folder | None = None
    cache_limit_gb: PositiveFloat = 100
    ud_url: str = "https://github.com/UniversalDependencies"
    fasttext_url: str = "https://dl.fbaipublicfiles.com/fasttext/vectors-crawl"


def home_folder() -> Path:
    """All state worth a backup: the job table, MLflow's store, uploads and artifacts."""
    return Environment().home or platformdirs.user_data_path("dimprobe")


def cache_folder() -> Path:
    """Vectors and downloads, which can be made again."""
    given = Environment()
    return given.cache or (given.home / "cache" if given.home else platformdirs.user_cache_path("dimprobe"))
