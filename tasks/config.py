"""What the API, the sweeper and the workers read from the environment."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from probing.errors import DimprobeError
from probing.io.downloads import without_password
from probing.io.environment import home_folder


@dataclass(frozen=True)
class Config:
    home: Path
    # URLs may hold passwords, so they stay out of the repr and hence out of logs.
    database_url: str = field(repr=False)
    broker_url: str | None = field(repr=False)
    """None means Celery's SQLite transport, in the home folder."""
    tracking_uri: str = field(repr=False)
    mlflow_url: str | None
    """Where a browser finds MLflow's UI."""
    experiment: str
    api_url: str | None
    token: str | None = field(repr=False)
    data_dirs: tuple[Path, ...]
    """The only folders that a request may name, with symbolic links resolved."""
    max_queued: int
    time_limit: float
    """Seconds that one attempt may run."""
    lease_seconds: float
    sweep_seconds: float

    @property
    def tracks_on_server(self) -> bool:
        """Whether MLflow is reached over HTTP, and not as a database."""
        return _is_server(self.tracking_uri)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> Self:
        """An empty variable counts as unset, which is what compose makes of a missing one."""
        given = {name: value for name, value in environment.items() if value}
        home = Path(given.get("DIMPROBE_HOME") or home_folder()).expanduser().absolute()
        tracking_uri = given.get("MLFLOW_TRACKING_URI", f"sqlite:///{home / 'mlflow.db'}")
        served = without_password(tracking_uri) if _is_server(tracking_uri) else None
        data_dirs = given.get("DIMPROBE_DATA_DIRS", "").split(os.pathsep)
        return cls(
            home=home,
            database_url=given.get("DIMPROBE_DATABASE_URL", f"sqlite:///{home / 'jobs.db'}"),
            broker_url=_broker_url(given.get("DIMPROBE_BROKER_URL")),
            tracking_uri=tracking_uri,
            mlflow_url=given.get("DIMPROBE_MLFLOW_URL") or served,
            experiment=given.get("MLFLOW_EXPERIMENT_NAME", "dimprobe"),
            api_url=given.get("DIMPROBE_URL"),
            token=given.get("DIMPROBE_TOKEN"),
            data_dirs=tuple(Path(folder).expanduser().resolve() for folder in data_dirs if folder),
            max_queued=math.ceil(_positive(given, "DIMPROBE_MAX_QUEUED", 10_000)),
            time_limit=_positive(given, "DIMPROBE_TIME_LIMIT", 24 * 3600),
            lease_seconds=_positive(given, "DIMPROBE_LEASE_SECONDS", 30),
            sweep_seconds=_positive(given, "DIMPROBE_SWEEP_SECONDS", 2),
        )


def _positive(given: Mapping[str, str], name: str, default: float) -> float:
    try:
        number = float(given.get(name, default))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise DimprobeError(
            f"{name} is {given[name]!r}. Set it to a number above 0, or unset it for {default}."
        )
    return number


def _broker_url(url: str | None) -> str | None:
    if url and not url.startswith(("redis://", "rediss://", "redis+socket://")):
        raise DimprobeError(
            "DIMPROBE_BROKER_URL is not a Redis URL. Set it like redis://127.0.0.1:6379/0, "
            "or unset it to queue jobs without a server."
        )
    return url


def _is_server(tracking_uri: str) -> bool:
    return tracking_uri.startswith(("http://", "https://"))
