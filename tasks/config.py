"""What the API, the sweeper, the workers and the client read from the environment, and how they log."""

import json
import logging
import math
import os
import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Self

from filelock import FileLock
from pydantic import AfterValidator, BaseModel, Field, PositiveFloat, ValidationError, field_validator
from pydantic_settings import NoDecode

from probing.errors import DimprobeError
from probing.io.disk import Folder, Variables, home_folder, make_private, replacing
from probing.io.downloads import without_password
from tasks.network import is_loopback_url

MLFLOW_USER = "dimprobe"
_SECRETS = "secrets.json"


def _is_server(tracking_uri: str) -> bool:
    return tracking_uri.startswith(("http://", "https://"))


def _mlflow_page(earlier: dict[str, Any]) -> str | None:
    return without_password(earlier["tracking_uri"]) if _is_server(earlier["tracking_uri"]) else None


class Secrets(BaseModel):
    """What a home's first server made up, for the secrets that the environment does not set."""

    token: str
    mlflow_password: str


class ApiAccess(Variables):
    """Where the API is, and what lets one in."""

    home: Folder = Field(default_factory=home_folder)
    url: str | None = Field(None, repr=False)
    token: str | None = Field(None, repr=False)

    def token_for(self, url: str) -> str | None:
        """The home's own token is offered to this machine alone."""
        if self.token or not (is_loopback_url(url) and (self.home / _SECRETS).is_file()):
            return self.token
        return _read_secrets(self.home).token


def _read_secrets(home: Path) -> Secrets:
    try:
        return Secrets.model_validate_json((home / _SECRETS).read_bytes())
    except ValidationError:
        raise DimprobeError(
            f"{home / _SECRETS} is damaged. Delete it, and start the service again."
        ) from None


class Config(ApiAccess):
    # URLs may hold passwords, so they stay out of the repr and hence out of logs.
    database_url: str = Field(
        default_factory=lambda earlier: f"sqlite:///{earlier['home']}/jobs.db", repr=False
    )
    tracking_uri: str = Field(
        default_factory=lambda earlier: f"sqlite:///{earlier['home']}/mlflow.db",
        validation_alias="MLFLOW_TRACKING_URI",
        repr=False,
    )
    mlflow_url: str | None = Field(default_factory=_mlflow_page)
    """Where a browser finds MLflow's UI."""
    mlflow_password: str | None = Field(None, min_length=12, repr=False)
    """The login of the MLflow that `serve` or compose starts. MLflow takes no shorter one."""
    experiment: str = Field("dimprobe", validation_alias="MLFLOW_EXPERIMENT_NAME")
    broker_url: str | None = Field(None, repr=False)
    """None means Celery's SQLite transport, in the home folder."""
    data_dirs: Annotated[tuple[Path, ...], NoDecode] = ()
    """The only folders that a request may name, with symbolic links resolved."""
    max_queued: Annotated[PositiveFloat, AfterValidator(math.ceil)] = 10_000
    time_limit: PositiveFloat = 24 * 3600
    """Seconds that one attempt may run."""
    lease_seconds: PositiveFloat = 30
    sweep_seconds: PositiveFloat = 2

    @field_validator("data_dirs", mode="before")
    @classmethod
    def _resolve(cls, given: Any) -> list[Path]:
        folders = given.split(os.pathsep) if isinstance(given, str) else given
        return [Path(folder).expanduser().resolve() for folder in folders if folder]

    @field_validator("broker_url")
    @classmethod
    def _require_redis(cls, url: str | None) -> str | None:
        if url and not url.startswith(("redis://", "rediss://", "redis+socket://")):
            raise ValueError("it is not a Redis URL, such as redis://127.0.0.1:6379/0")
        return url

    @property
    def scratch(self) -> Path:
        """For files on their way in or out. It is on the home's disk, so that they can be renamed into place."""
        return self.home / "scratch"

    @property
    def mlflow_files(self) -> Path:
        """Where a store of this home's own keeps its runs' files."""
        return self.home / "mlflow-artifacts"

    @property
    def tracks_on_server(self) -> bool:
        """Whether MLflow is reached over HTTP, and not as a database."""
        return _is_server(self.tracking_uri)

    def with_secrets(self) -> Self:
        """With a token and MLflow's password. One that is not set is the home's own, which is made on first use."""
        if self.token and self.mlflow_password:
            return self
        self.open_home()
        with FileLock(self.home / "secrets.lock"):
            if not (self.home / _SECRETS).exists():
                made = Secrets(token=secrets.token_hex(24), mlflow_password=secrets.token_hex(24))
                with replacing(self.home / _SECRETS) as draft:
                    draft.touch(mode=0o600)
                    draft.write_text(made.model_dump_json(indent=1))
        stored = _read_secrets(self.home)
        return self.model_copy(update={name: getattr(self, name) or secret for name, secret in stored})

    def open_home(self) -> None:
        """Make the home folder if need be, and close it to other users."""
        try:
            make_private(self.home)
            self.scratch.mkdir(exist_ok=True)
        except OSError as error:
            raise DimprobeError(
                f"Cannot write in {self.home}: {error.strerror}. Set DIMPROBE_HOME to a folder of yours."
            ) from error


_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class JsonFormatter(logging.Formatter):
    """Whatever a call passes as `extra`, such as `job_id`, becomes a field."""

    def __init__(self, fields: dict[str, str]) -> None:
        super().__init__()
        self._fields = fields

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "process": record.process,
            "message": record.getMessage(),
            **self._fields,
            **{name: value for name, value in vars(record).items() if name not in _BUILT_IN},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure_logs(**fields: str) -> None:
    """Every line from now on carries `fields`."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(fields))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("probing", "tasks", "service"):
        logging.getLogger(package).setLevel(logging.INFO)
