"""MLflow runs that can be written twice and still come out once, and their descriptions.

Each run is found again by a tag, and its metrics carry the time at which the job ended, not the time of
logging. MLflow drops a point that it already has, so the process that takes over after a crash simply
writes everything again.
"""

import hashlib
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock

from probing.io.disk import replacing
from probing.outcomes.base import Metrics
from probing.report.rows import result_name
from probing.report.verdict import score_cells
from probing.report.view import Cell, Link, Table, as_text
from probing.schema.results import Result, leading_curves
from probing.stats.aggregates import most_steps
from tasks.config import Config
from tasks.network import answers
from tasks.pages import MOST_CURVES, curves_page, run_page
from tasks.storage.artifacts import files_under, without_links

_SQLITE = "sqlite:///"
_ENVIRONMENT = {
    # The outbox does the retrying. MLflow's own would block for minutes, and could create a run twice.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_CONFIGURE_LOGGING": "false",
}


def prepare_store(config: Config) -> Any:
    """An `MlflowClient`. Two first starts on one database would race in its migration, hence the lock."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient  # noqa: PLC0415 (it takes seconds, and reads the variables above)

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    config.home.mkdir(parents=True, exist_ok=True)
    with FileLock(config.home / "mlflow.lock"):
        file = Path(config.tracking_uri.removeprefix(_SQLITE))
        if config.tracking_uri.startswith(_SQLITE) and "?" not in file.name and not file.exists():
            # A first migration that is killed leaves a database that MLflow can neither open nor finish.
            with replacing(file, alone=True) as draft:
                MlflowClient(f"{_SQLITE}{draft}")
        return MlflowClient(config.tracking_uri)


def server_answers(config: Config) -> bool:
    """Asks with the login that MLflow's client would use, without the seconds that importing it takes."""
    user, password, token, certificates, insecure = (
        os.environ.get(f"MLFLOW_TRACKING_{name}", "")
        for name in ("USERNAME", "PASSWORD", "TOKEN", "SERVER_CERT_PATH", "INSECURE_TLS")
    )
    return answers(
        f"{config.tracking_uri.rstrip('/')}/health",
        seconds=2,
        auth=(user.encode(), password.encode()) if user and password else None,
        headers={"Authorization": f"Bearer {token}"} if token else {},
        verify=certificates or insecure.lower() not in ("true", "1"),
    )


def experiment_id(client: Any, config: Config) -> str:
    """The experiment to log into. A deleted one keeps its name, so the next takes a number."""
    from mlflow.exceptions import MlflowException  # noqa: PLC0415

    # A server chooses where artifacts go. A bare database would put them in the working folder.
    artifacts = None if config.tracks_on_server else config.mlflow_files.as_uri()
    for number in itertools.count(1):
        name = config.experiment if number == 1 else f"{config.experiment}-{number}"
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            try:
                return client.create_experiment(name, artifact_location=artifacts)
            except MlflowException:
                # Another process may have been quicker.
                if (experiment := client.get_experiment_by_name(name)) is None:
                    raise
        if experiment.lifecycle_stage == "active":
            break
    return experiment.experiment_id


def erase_runs(client: Any, config: Config, job_id: str) -> None:
    """Delete a job's runs and their files, whatever experiment they are in, and whether or not it is deleted."""
    from mlflow.entities import ViewType  # noqa: PLC0415
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository  # noqa: PLC0415

    # Never the files of the home that this one was copied from.
    own_files = "mlflow-artifacts:" if config.tracks_on_server else config.mlflow_files.as_uri()
    experiments = [each.experiment_id for each in client.search_experiments(ViewType.ALL, max_results=50_000)]
    for run in search(client, experiments, JOB_TAG, job_id, run_view_type=ViewType.ALL):
        if run.info.artifact_uri.startswith(own_files):
            get_artifact_repository(run.info.artifact_uri, config.tracking_uri).delete_artifacts()
        if run.info.lifecycle_stage == "active":
            # MLflow still opens a deleted run's page, which looks like any other.
            client.update_run(run.info.run_id, name=f"Deleted: {run.info.run_name}"[:250])
            client.set_tag(run.info.run_id, DESCRIPTION, "The job was deleted, and its files with it.")
            client.delete_run(run.info.run_id)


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
    """A function that raises if another process has taken over."""
    tags: Mapping[str, str]
    """The user's tags, which every run gets."""
    upload_names: Mapping[str, str]
    """Each upload's name, by its id. A tag shows the name, and a param the id."""


class Run:
    """One MLflow run. It has its id at once, and its content is sent later by `keep_open` or `ending`.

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
        """Find the run by its key, or create it. If none has this key, the run with the key `formerly` is given it."""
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
        """Log params. MLflow refuses to change one, so a param that the run had before an upgrade stays as it is."""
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
        """Log metrics. A lone number gets step 0, and a list's steps count from 1."""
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
        """A child run. `key` tells it from its siblings and must hold no quote.

        `position` orders them in MLflow's list.
        """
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
        """End this run and its children, since MLflow would leave RUNNING a child whose logging was cut off."""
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
    # The dot keeps a shortened key from clashing, since no other key holds one.
    return f"{whole[: _LONGEST_KEY - 33].rstrip('/')}.{hashlib.sha256(whole.encode()).hexdigest()[:32]}"


_MOST_ROWS = 20


def overview(results: Sequence[Result], experiment_id: str, report_page: str) -> str:
    """Links to the report and the curves, and a table whose rows link to their runs, in Markdown."""
    labels = " and ".join(dict.fromkeys(result.headlines[0].label for result in results))
    curves = curves_page(
        [experiment_id], [result.run_id or "" for result in results], leading_curves(results)
    )
    which = f"the first {MOST_CURVES} results" if len(results) > MOST_CURVES else "every result"
    has_seeds = len({result.seed for result in results}) > 1
    table = Table(
        [
            {
                "Result": Link(
                    result_name(result, with_seed=has_seeds), run_page(experiment_id, result.run_id or "")
                )
            }
            | {"First": result.dimension_names[0]}
            | score_cells(result, most_steps(results))
            for result in results[:_MOST_ROWS]
        ]
    )
    lines = [
        f"[Report]({report_page}) · [{labels} curves of {which}]({curves})",
        "",
    ]
    lines += [_row(table.labels), "| --- " * len(table.labels) + "|"]
    lines += [_row(map(row.get, table.headings)) for row in table.rows]
    if len(results) > _MOST_ROWS:
        lines += ["", f"The report has the other {len(results) - _MOST_ROWS}."]
    return "\n".join(lines)


def as_markdown(cell: Cell) -> str:
    text = re.sub(r"[][<>&|*_`~\\!:@#]", lambda mark: f"&#{ord(mark[0])};", as_text(cell))
    return f"[{text}]({cell.address})" if isinstance(cell, Link) else text


def _row(cells: Iterable[Cell]) -> str:
    """A row of a Markdown table, padded since MLflow leaves no room between columns."""
    return "| " + "".join(f"{as_markdown(cell)}&emsp; | " for cell in cells).rstrip()
