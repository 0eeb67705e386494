"""MLflow runs that can be written twice and still come out once.

Each run is found again by a tag, and its metrics carry the time at which the job ended, not the time of
logging. MLflow drops a point that it already has, so the process that takes over after a crash simply
writes everything again.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from probing.outcomes.base import Metrics
from tasks.pages import run_page
from tasks.storage.links import without_links
from tasks.storage.packing import files_under

FORMAT_VERSION = 1
KEY_TAG = "dimprobe.key"
JOB_TAG = "dimprobe.job"
ENDING_TAG = "dimprobe.ending"
DESCRIPTION = "mlflow.note.content"

# After any verdict, dimprobe's descriptions go on with a link or with "The job". Any other is a user's.
_OWN_DESCRIPTION = re.compile(r"(\*\*(?P<verdict>.+)\*\*\n\n)?(\[|The job )")
_PARENT_TAG = "mlflow.parentRunId"
_LONGEST_KEY = 250
_LONGEST_TAG = 8000
_LONGEST_VALUE = 5000


@dataclass(frozen=True)
class Session:
    """Where and when one outbox event is logged."""

    client: Any
    experiment_id: str
    job_id: str
    started_ms: int
    ended_ms: int
    keep_lease: Callable[[], None]
    """Raises if another process has taken over."""
    tags: Mapping[str, str]
    """The user's tags, which every run gets."""
    upload_names: Mapping[str, str]
    """Each upload's name, by its id. A tag shows the name, and a param the id."""


class Run:
    """A run has its id at once. Its content is sent by `keep_open` or `ending`, and a child's with its parent's.

    So all of a job's runs exist before the slow part, filling them, begins.
    """

    def __init__(
        self,
        session: Session,
        key: str,
        name: str,
        tags: Mapping[str, str],
        formerly: str | None = None,
        parent: "Run | None" = None,
    ) -> None:
        """Find the run, or create it. If none has this key, the one with the key `formerly` gets it."""
        self._session = session
        self._parent = parent
        self._params: dict[str, str] = {}
        self._tags = {**session.tags, KEY_TAG: key}
        self._points: list[tuple[str, float, int]] = []
        self._datasets: dict[tuple[str, str], str] = {}
        self._files: dict[PurePosixPath, Path] = {}
        self._for_children = ""
        self._ended_children: list[tuple[Run, str]] = []
        client = session.client
        found = self._find(KEY_TAG, key) or (self._find(KEY_TAG, formerly) if formerly else [])
        # A request that timed out can still have made its run.
        for twin in found[1:]:
            client.set_terminated(twin.info.run_id, "KILLED")
            client.delete_run(twin.info.run_id)
        if not found:
            session.keep_lease()
            tags = {**tags, **self._tags, "dimprobe.format": str(FORMAT_VERSION)}
            found = [client.create_run(session.experiment_id, session.started_ms, tags, _text(name)[:250])]
        self._as_found = found[0]
        self.id: str = self._as_found.info.run_id

    @property
    def is_complete(self) -> bool:
        return self._as_found.info.status == "FINISHED"

    def page(self, artifact: str) -> str:
        return run_page(self._session.experiment_id, self.id, artifact)

    def describe(self, markdown: str, verdict: str = "") -> None:
        """Set the run's description, unless a user has written one."""
        if _OWN_DESCRIPTION.match(self._as_found.data.tags.get(DESCRIPTION, "[")):
            self._tags[DESCRIPTION] = _text(_led_by(verdict, markdown), _LONGEST_TAG)

    def describe_children(self, markdown: str) -> None:
        """Set what follows the verdict in the description of each of the job's children, present and to come."""
        self._for_children = markdown
        for child in self._find(JOB_TAG, self._session.job_id):
            tags = child.data.tags
            is_result = tags.get(_PARENT_TAG) == self.id and ENDING_TAG not in tags
            own = _OWN_DESCRIPTION.match(tags.get(DESCRIPTION, "["))
            if is_result and own and (new := _led_by(own["verdict"], markdown)) != tags.get(DESCRIPTION):
                self._session.keep_lease()
                self._session.client.set_tag(child.info.run_id, DESCRIPTION, new)

    def dataset(self, name: str, digest: str, location: str) -> None:
        """An input of the run. Lists show the digest beside the name, so it is kept short."""
        self._datasets[_text(name)[:250], digest[:8]] = location

    def untag(self, name: str) -> None:
        if name in self._as_found.data.tags:
            self._session.client.delete_tag(self.id, name)

    def params(self, values: Mapping[str, Any]) -> None:
        """MLflow refuses to change a param, so one that the run had before an upgrade stays as it is."""
        had = self._as_found.data.params
        self._params |= {name: _text(value) for name, value in values.items() if name not in had}

    def tags(self, values: Mapping[str, Any]) -> None:
        texts = {
            name: str(value).lower() if isinstance(value, bool) else _text(value)
            for name, value in values.items()
            if value is not None
        }
        self._tags |= {name: self._session.upload_names.get(text, text) for name, text in texts.items()}

    def metrics(self, values: Metrics) -> None:
        """A lone number gets step 0, and a list's steps count from 1."""
        for parts, value in values.items():
            if isinstance(value, Mapping):
                points = list(value.items())
            elif isinstance(value, Sequence):
                points = list(enumerate(value, 1))
            else:
                points = [] if value is None else [(0, value)]
            self._points += [(key(*parts), figure, step) for step, figure in points]

    def artifacts(self, folder: Path, *, subfolders: bool = True, under: str = "") -> None:
        for name, path in files_under(folder).items():
            if subfolders or "/" not in name:
                self._files[PurePosixPath(under, name)] = path

    def child(self, key: str, name: str, position: int = 0, verdict: str = "") -> "Run":
        """`key` tells it from the job's other children, and holds no quote. MLflow lists runs by their start."""
        moment = self._session.ended_ms + position
        session = replace(self._session, started_ms=moment, ended_ms=moment)
        tags = {_PARENT_TAG: self.id, JOB_TAG: session.job_id}
        if self._for_children:
            tags[DESCRIPTION] = _text(_led_by(verdict, self._for_children), _LONGEST_TAG)
        return Run(session, f"{self.id}/{session.job_id}/{key}", name, tags, parent=self)

    def children(self) -> set[str]:
        """The ids of the child runs that nobody has deleted."""
        return {run.info.run_id for run in self._find(_PARENT_TAG, self.id)}

    def keep_open(self, until: Callable[[], bool] = lambda: False) -> None:
        """Send what there is, and leave the run RUNNING: its job is. Once `until` holds, no more children are sent."""
        if self._as_found.info.status != "RUNNING":
            self._session.client.update_run(self.id, "RUNNING")
        self._send(until)

    @contextmanager
    def ending(self, status: str = "FINISHED") -> Iterator["Run"]:
        """End the run after the block. A run that says FINISHED is therefore complete."""
        if self._parent:
            yield self
            self._parent._ended_children.append((self, status))
            return
        try:
            yield self
            self._send()
        except Exception:
            # If logging fails for good, the run must not stay RUNNING. A later try mends it.
            with suppress(Exception):
                self._end_with_children("FAILED")
            raise
        self._end_with_children(status)

    def _find(self, tag: str, value: str) -> list[Any]:
        self._session.keep_lease()
        return search(self._session.client, [self._session.experiment_id], tag, value)

    def _send(self, until: Callable[[], bool] = lambda: False) -> None:
        from mlflow.entities import Dataset, DatasetInput, Metric, Param, RunTag  # noqa: PLC0415

        client = self._session.client
        self._session.keep_lease()
        client.log_batch(
            self.id,
            [Metric(name, float(value), self._session.ended_ms, step) for name, value, step in self._points],
            [Param(*pair) for pair in self._params.items()],
            [RunTag(*pair) for pair in self._tags.items()],
            synchronous=True,
        )
        inputs = [
            DatasetInput(Dataset(name, digest, "local", json.dumps({"uri": location})))
            for (name, digest), location in self._datasets.items()
        ]
        if inputs:
            client.log_inputs(self.id, inputs)
        for name, path in self._files.items():
            self._session.keep_lease()
            if name.suffix == ".html":
                client.log_text(self.id, without_links(path.read_text(encoding="utf-8")), str(name))
            else:
                client.log_artifact(self.id, str(path), str(name.parent) if name.parent.name else None)
        while self._ended_children and not until():
            child, status = self._ended_children.pop(0)
            child._send()
            child._end(child.id, status)

    def _end_with_children(self, status: str) -> None:
        """MLflow would leave RUNNING a child whose logging was cut off."""
        for child in self._find(_PARENT_TAG, self.id):
            if child.info.status == "RUNNING":
                self._end(child.info.run_id, "KILLED")
        self._end(self.id, status)

    def _end(self, run_id: str, status: str) -> None:
        self._session.keep_lease()
        self._session.client.set_terminated(run_id, status, self._session.ended_ms)


def search(client: Any, experiment_ids: list[str], tag: str, value: str, **options: Any) -> list[Any]:
    """Every run with this tag."""
    runs, token = [], None
    while True:
        page = client.search_runs(
            experiment_ids,
            f"tags.`{tag}` = '{value}'",
            order_by=["attributes.run_id"],
            page_token=token,
            **options,
        )
        runs += page
        if not (token := page.token):
            return runs


def _led_by(verdict: str | None, markdown: str) -> str:
    return f"**{verdict}**\n\n{markdown}" if verdict else markdown


def _text(value: Any, longest: int = _LONGEST_VALUE) -> str:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | tuple | dict) else str(value)
    # MLflow on PostgreSQL cannot store NUL.
    text = text.replace("\0", r"\0")
    return text if len(text) <= longest else text[: longest - 1] + "…"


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
