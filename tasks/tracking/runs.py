"""MLflow runs that can be written twice and still come out once.

Each run is found again by a tag, and its metrics carry the time at which the job ended, not the time of
logging. MLflow drops a point that it already has, so the process that takes over after a crash simply
writes everything again.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from tasks.storage.packing import files_under

FORMAT_VERSION = 1
KEY_TAG = "dimprobe.key"
_LONGEST_KEY = 250
_LONGEST_VALUE = 5000


@dataclass(frozen=True)
class Session:
    """Where and when one outbox entry is logged."""

    client: Any
    experiment_id: str
    job_id: str
    started_ms: int
    ended_ms: int
    keep_lease: Callable[[], None]
    """Raises if another process has taken over."""


class Run:
    """Params, tags and metrics are sent in one batch when the run ends. Keys come from `key`."""

    def __init__(self, session: Session, key: str, name: str, tags: Mapping[str, str]) -> None:
        self._session = session
        self._params: dict[str, str] = {}
        self._tags: dict[str, str] = {}
        self._points: list[tuple[str, float, int]] = []
        client = session.client
        session.keep_lease()
        found = client.search_runs(
            [session.experiment_id], f"tags.`{KEY_TAG}` = '{key}'", order_by=["attributes.run_id"]
        )
        # A request that timed out can still have made its run.
        for twin in found[1:]:
            client.set_terminated(twin.info.run_id, "KILLED")
            client.delete_run(twin.info.run_id)
        tags = {**tags, KEY_TAG: key, "dimprobe.format": str(FORMAT_VERSION)}
        session.keep_lease()
        run = (
            found[0]
            if found
            else client.create_run(session.experiment_id, session.started_ms, tags, _text(name)[:250])
        )
        self.id: str = run.info.run_id
        self._status = run.info.status

    def params(self, values: Mapping[str, Any]) -> None:
        self._params |= {name: _text(value) for name, value in values.items()}

    def tags(self, values: Mapping[str, Any]) -> None:
        self._tags |= {name: _text(value) for name, value in values.items() if value is not None}

    def metrics(self, values: Mapping[str, float | None]) -> None:
        self._points += [(name, value, 0) for name, value in values.items() if value is not None]

    def curve(self, name: str, values: Iterable[float], steps: Iterable[int] | None = None) -> None:
        """Steps count from 1 unless they are given."""
        points = enumerate(values, 1) if steps is None else zip(steps, values, strict=True)
        self._points += [(name, value, step) for step, value in points]

    def artifacts(self, folder: Path, *, subfolders: bool = True, under: str = "") -> None:
        for name, path in files_under(folder).items():
            if subfolders or "/" not in name:
                self._session.keep_lease()
                subfolder = str(PurePosixPath(under, name).parent)
                self._session.client.log_artifact(self.id, str(path), None if subfolder == "." else subfolder)

    def child(self, key: str, name: str) -> "Run":
        """`key` tells it from the job's other children, and holds no quote."""
        session = self._session
        tags = {"mlflow.parentRunId": self.id, "dimprobe.job": session.job_id}
        return Run(session, f"{self.id}/{session.job_id}/{key}", name, tags)

    def keep_open(self) -> None:
        """Send what there is, and leave the run RUNNING: its study is."""
        self._flush()
        if self._status != "RUNNING":
            self._session.client.update_run(self.id, "RUNNING")

    @contextmanager
    def ending(self, status: str = "FINISHED") -> Iterator["Run"]:
        """End the run after the block. A run that says FINISHED is therefore complete."""
        try:
            yield self
            self._flush()
        except Exception:
            # If logging fails for good, the run must not stay RUNNING. A later try mends it.
            with suppress(Exception):
                self._end("FAILED")
            raise
        self._end(status)

    def _flush(self) -> None:
        from mlflow.entities import Metric, Param, RunTag  # noqa: PLC0415

        self._session.keep_lease()
        self._session.client.log_batch(
            self.id,
            [Metric(name, float(value), self._session.ended_ms, step) for name, value, step in self._points],
            [Param(*pair) for pair in self._params.items()],
            [RunTag(*pair) for pair in self._tags.items()],
            synchronous=True,
        )

    def _end(self, status: str) -> None:
        self._session.keep_lease()
        self._session.client.set_terminated(self.id, status, self._session.ended_ms)


def _text(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | tuple | dict) else str(value)
    # MLflow on PostgreSQL cannot store NUL.
    text = text.replace("\0", r"\0")
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 1] + "…"


def key(*parts: str) -> str:
    """A key from users' text, joined with `/`. Different parts never give the same key.

    A character that MLflow refuses, or that has a meaning here, becomes its code point between colons.
    """
    escaped = (re.sub(r"[^\w -]", lambda found: f":{ord(found[0]):x}:", part) or "::" for part in parts)
    whole = "/".join(escaped)
    if len(whole) <= _LONGEST_KEY:
        return whole
    # No shorter key holds a dot.
    return f"{whole[: _LONGEST_KEY - 33].rstrip('/')}.{hashlib.sha256(whole.encode()).hexdigest()[:32]}"
