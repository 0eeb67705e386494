"""The Python client of the API.

job = Client("http://127.0.0.1:8000").submit(treebank="sample", attributes=["Tense"])
job.wait().to_dataframe()
"""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard
from urllib.parse import quote

from pydantic_core import to_jsonable_python

from probing.errors import DimprobeError
from probing.schema.fields import parse_settings
from probing.schema.tagger_jobs import EvaluationOutcome, TaggerOutcome, TaggingOutcome
from probing.study.study_request import StudySettings, load_study
from service import resources
from service.documents import JobPage, JobStatus, StoredUpload
from service.remote.connection import Connection, ServiceError
from service.remote.job import JobFailedError, RemoteJob
from service.remote.results import Comparison, ProbeResults, StudyResults, comparison_link
from service.remote.uploads import Uploader, explain_missing_path
from service.resources import Outcome, Resource
from tasks.job import is_job_id

if TYPE_CHECKING:
    from probing.report.pairing import PairedResult, Side

__all__ = ["Client", "JobFailedError", "RemoteJob", "ServiceError"]

PastProbe = RemoteJob[Any] | str | os.PathLike[str]

_PROBES = resources.PROBES.read_as(ProbeResults)
_STUDIES = resources.STUDIES.read_as(StudyResults)
_RESOURCES: dict[str, Resource[Any]] = {**resources.RESOURCES, "probe": _PROBES, "study": _STUDIES}


class Client:
    def __init__(
        self, url: str | None = None, token: str | None = None, *, retry_for: float = 60, quiet: bool = False
    ) -> None:
        """`url` and `token` default to DIMPROBE_URL and DIMPROBE_TOKEN.

        A request is repeated for `retry_for` seconds while the server is away or busy. Progress goes to
        stderr unless `quiet`.
        """
        self._connection = Connection(url, token, retry_for, quiet=quiet)

    def submit(self, treebank: str | os.PathLike[str], **fields: Any) -> RemoteJob[ProbeResults]:
        """Queue a probe. Takes any field of a request, and `idempotency_key`, `time_limit` and `upload`.

        Files on this machine are uploaded first; with `upload=False`, paths are the server's. However often
        the request is sent, one job comes of it; give an `idempotency_key` to extend that to a later call.
        """
        return self._start(_PROBES, treebank=treebank, **fields)

    def study(self, source: str | os.PathLike[str] | None = None, **fields: Any) -> RemoteJob[StudyResults]:
        """Queue a study from a TOML file, a name such as "paper", or fields alone. Fields beat the file."""
        if source is None:
            return self._start(_STUDIES, **fields)
        options = {
            name: fields.pop(name) for name in ("idempotency_key", "time_limit", "upload") if name in fields
        }
        study = load_study(os.fspath(source), _as_json(fields))
        return self._start(_STUDIES, **options, **study.model_dump(mode="json", exclude_unset=True))

    def train_tagger(self, target: str | os.PathLike[str], **fields: Any) -> RemoteJob[TaggerOutcome]:
        """Queue a tagger's training. Later requests name the tagger by this job's id."""
        return self._start(resources.TAGGERS, target=target, **fields)

    def evaluate_tagger(
        self, tagger: str, treebank: str | os.PathLike[str], **fields: Any
    ) -> RemoteJob[EvaluationOutcome]:
        """Queue the scoring of a trained tagger against a treebank."""
        return self._start(resources.EVALUATIONS, tagger=tagger, treebank=treebank, **fields)

    def tag(self, tagger: str, file: str | os.PathLike[str], **fields: Any) -> RemoteJob[TaggingOutcome]:
        """Queue the tagging of a file. The answer is the job's artifact tagged.conllu."""
        return self._start(resources.TAGGINGS, tagger=tagger, file=file, **fields)

    def _start(
        self,
        resource: Resource[Outcome],
        /,
        *,
        idempotency_key: str | None = None,
        time_limit: int | None = None,
        upload: bool = True,
        **fields: Any,
    ) -> RemoteJob[Outcome]:
        request = _as_json(fields)
        settings = parse_settings(resource.settings, request)
        if upload:
            with self._connection.progress() as progress:
                uploader = Uploader(self._connection, progress)
                if isinstance(settings, StudySettings):
                    request = uploader.study_with_uploads(settings)
                else:
                    request = uploader.with_uploads(request)
        try:
            status = self._connection.document(
                JobStatus,
                "POST",
                resource.route,
                json=request,
                params={"time_limit": time_limit},
                headers={"Idempotency-Key": quote(idempotency_key or uuid.uuid4().hex)},
            )
        except ServiceError as refusal:
            raise explain_missing_path(refusal, request) if upload else refusal from None
        return RemoteJob(self._connection, resource, status)

    def upload(self, path: str | os.PathLike[str]) -> StoredUpload:
        """Send a treebank's folder, an archive or one file, unless the server has it."""
        with self._connection.progress() as progress:
            return Uploader(self._connection, progress).upload(os.fspath(path))

    def job(self, job_id: str) -> RemoteJob[Any]:
        """A job of any kind, by its id."""
        return self._handle(self._connection.document(JobStatus, "GET", f"/jobs/{quote(job_id, safe='')}"))

    def jobs(self, kind: str | None = None, **filters: str | None) -> Iterator[RemoteJob[Any]]:
        """Newest first, a page at a time. The filters are `state`, `treebank`, `model` and `parent_id`."""
        if kind is not None and kind not in _RESOURCES:
            raise DimprobeError(f"No kind of job is called {kind!r}. The kinds are: {', '.join(_RESOURCES)}.")
        route, cursor = _RESOURCES[kind].route if kind else "/jobs", None
        while True:
            page = self._connection.document(JobPage, "GET", route, params={**filters, "cursor": cursor})
            yield from map(self._handle, page.items)
            if not (cursor := page.next_cursor):
                return

    def compare(self, jobs: Iterable[PastProbe]) -> Comparison:
        """Pull the results of finished probes and studies. Each is a job, its id, or a probe's folder."""
        statuses: list[JobStatus | None] = []
        results = []
        for job in jobs:
            if _is_folder(job):
                statuses.append(None)
                results += self._side(job).results
            else:
                handle = self._of_kind(job, "probe", "study")
                statuses.append(handle.last_status)
                results += handle.results().results
        return Comparison(results, comparison_link(statuses, results))

    def paired_test(
        self,
        first: PastProbe,
        second: PastProbe,
        *,
        attribute: str | None = None,
        layers: tuple[int, int] | None = None,
        k: int | None = None,
    ) -> "list[PairedResult]":
        """Test the first probe against the second on the same test words, for each attribute of both.

        Each is a job, its id, or a folder of its files. `layers` picks one layer of each.
        """
        from probing.report.pairing import paired_tests

        return paired_tests(self._side(first), self._side(second), attribute=attribute, layers=layers, k=k)

    def _side(self, probe: PastProbe) -> "Side":
        from probing.report.pairing import Side, side_in_folder

        if _is_folder(probe):
            return side_in_folder(Path(probe).expanduser())
        job = self._of_kind(probe, "probe")
        return Side(job.results().results, lambda result: job.artifact(f"{result.folder}/test_scores.csv"))

    def _of_kind(self, job: PastProbe, *kinds: str) -> RemoteJob[Any]:
        fresh = self.job(job.id if isinstance(job, RemoteJob) else str(job))
        if fresh.last_status.kind not in kinds:
            raise DimprobeError(
                f"Job {fresh.id} is of the kind {fresh.last_status.kind}. Give a {' or a '.join(kinds)}."
            )
        return fresh

    def _handle(self, status: JobStatus) -> RemoteJob[Any]:
        if status.kind not in _RESOURCES:
            raise ServiceError(f"Job {status.id} is of a kind, {status.kind}, that needs a newer dimprobe.")
        return RemoteJob(self._connection, _RESOURCES[status.kind], status)


def _is_folder(probe: PastProbe) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(probe, os.PathLike) or (isinstance(probe, str) and not is_job_id(probe))


def _as_json(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Paths become text; ranges and NumPy's arrays and numbers become plain ones."""
    return to_jsonable_python(dict(fields), fallback=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, range):
        return list(value)
    if not hasattr(value, "tolist"):
        raise DimprobeError(f"A request cannot hold a {type(value).__name__}. Give text, numbers or lists.")
    return value.tolist()
