"""A method for each kind of job, and for the history of jobs."""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from probing.data.inspection import Inspection
from probing.errors import DimprobeError
from probing.outcomes.ablate import AblateOutcome
from probing.outcomes.answer import AnswerOutcome
from probing.outcomes.apply import ApplyOutcome
from probing.outcomes.cards import CardsOutcome
from probing.outcomes.monitor import MonitorOutcome
from probing.outcomes.patch import PatchOutcome
from probing.outcomes.probe import ProbeOutcome
from probing.outcomes.steer import SteerOutcome
from probing.outcomes.study import StudyOutcome
from probing.outcomes.tagger import EvaluationOutcome, TaggerOutcome, TaggingOutcome
from probing.outcomes.transfer import TransferOutcome
from probing.report.rows import to_dataframe
from probing.schema.ablation import AblateSettings
from probing.schema.answers import AnswerSettings
from probing.schema.applications import ApplySettings, TransferSettings
from probing.schema.cards import CardsSettings
from probing.schema.edits import PatchSettings, SteerSettings
from probing.schema.fields import Role, Settings, as_json, parse_settings
from probing.schema.monitoring import MonitorSettings
from probing.schema.probe_request import CorpusSettings, ProbeSettings
from probing.schema.signatures import takes
from probing.schema.tagger_jobs import EvaluationSettings, TaggerSettings, TaggingSettings
from probing.studies.request import StudySettings, study_fields
from service.client.connection import Connection, Document, ServiceError, Uploader, explain_missing_path
from service.client.jobs import Comparison, RemoteJob, comparison_of, probe_of, results_of
from service.documents import Deletion, JobPage, JobStatus, StoredUpload
from tasks.job import stands_for_job
from tasks.kinds import KINDS, PROBE, STUDY, kind_of
from tasks.planning import Filing, split_filing

if TYPE_CHECKING:
    from probing.outcomes.comparison import PairedResult


PastProbe = RemoteJob[Any] | str | os.PathLike[str]


class JobOptions(Filing):
    """What every method that queues a job takes, beside the fields of its request."""

    idempotency_key: str | None = None
    """One call makes one job, however often it is sent. With the same key, a later call gives that job too."""
    time_limit: int | None = None
    """Seconds that the job may run, if fewer than the server allows."""
    upload: bool = True
    """Upload the files on this machine that the request names. Otherwise every path is the server's."""


class Client:
    def __init__(
        self, url: str | None = None, token: str | None = None, *, retry_for: float = 60, quiet: bool = False
    ) -> None:
        """Connect to a dimprobe service.

        Args:
            url: The API's address. Default: DIMPROBE_URL, or http://127.0.0.1:8000.
            token: The bearer token. Default: DIMPROBE_TOKEN, or for a server on this machine the one in DIMPROBE_HOME.
            retry_for: Seconds for which a request is repeated while the server is away or busy.
            quiet: Show no progress on stderr.
        """
        self._connection = Connection(url, token, retry_for, quiet=quiet)

    @takes(ProbeSettings, JobOptions)
    def submit(self, dataset: Any = None, **options: Any) -> RemoteJob[ProbeOutcome]:
        """Queue a probe.

        Args:
            dataset: A path, a name, an upload's id, or a table in memory.
        """
        return self._start(ProbeSettings, dataset=dataset, **options)

    @takes(CorpusSettings)
    def inspect(self, dataset: Any = None, *, upload: bool = True, **options: Any) -> Inspection:
        """What a dataset offers to probe. This queues nothing.

        Args:
            dataset: A path, a name, an upload's id, or a table in memory.
            upload: Upload the dataset if it is on this machine. Otherwise its path is the server's.
        """
        request = self._as_request(CorpusSettings, {"dataset": dataset, **options})
        return self._post(Inspection, "/inspections", CorpusSettings, request, upload)

    def _as_request(self, model: type[Settings], fields: dict[str, Any]) -> dict[str, Any]:
        """The fields as JSON. A job stands for its id, and data in memory is uploaded."""
        request = {name: _id_of(value) for name, value in fields.items()}
        for name, role in model.roles().items():
            if request.get(name) is None:
                request.pop(name, None)
            elif role in (Role.DATASET, Role.FILE) and not isinstance(request[name], str | os.PathLike):
                given = request[name]
                is_list = isinstance(given, list | tuple)
                request[name] = self.upload(
                    to_dataframe([{"text": each} for each in given]) if is_list else given
                ).id
        return as_json(request)

    @takes(ApplySettings, JobOptions)
    def apply(
        self, result: RemoteJob[Any] | str, file: str | os.PathLike[str], **options: Any
    ) -> RemoteJob[ApplyOutcome]:
        """Queue a stored probe's predictions for new text.

        Args:
            result: A finished probe: its job, or its id.
            file: CoNLL-U, a table, or one text on each line.
        """
        return self._start(ApplySettings, result=result, file=file, **options)

    @takes(CardsSettings, JobOptions)
    def cards(self, result: RemoteJob[Any] | str | None = None, **options: Any) -> RemoteJob[CardsOutcome]:
        """Queue the cards of a stored probe's dimensions, or of a model's `dimensions` by name.

        Args:
            result: A finished probe: its job, or its id.
        """
        return self._start(CardsSettings, result=result, **options)

    @takes(AblateSettings, JobOptions)
    def ablate(self, dataset: Any, **options: Any) -> RemoteJob[AblateOutcome]:
        """Queue an ablation of the neurons that a model relies on.

        Args:
            dataset: A path, a name, an upload's id, or a table in memory.
        """
        return self._start(AblateSettings, dataset=dataset, **options)

    @takes(PatchSettings, JobOptions)
    def patch(self, pairs: Any, **options: Any) -> RemoteJob[PatchOutcome]:
        """Queue patching on minimal pairs.

        Args:
            pairs: A file, a folder, an upload's id, or a table in memory.
        """
        return self._start(PatchSettings, pairs=pairs, **options)

    @takes(SteerSettings, JobOptions)
    def steer(self, result: RemoteJob[Any] | str, prompts: Any, **options: Any) -> RemoteJob[SteerOutcome]:
        """Queue steering by a stored probe.

        Args:
            result: A finished probe: its job, or its id.
            prompts: A file, a table in memory, or a list of texts or conversations.
        """
        return self._start(SteerSettings, result=result, prompts=prompts, **options)

    @takes(MonitorSettings, JobOptions)
    def monitor(self, result: RemoteJob[Any] | str, texts: Any, **options: Any) -> RemoteJob[MonitorOutcome]:
        """Queue the watching of texts by a stored probe.

        Args:
            result: A finished probe: its job, or its id.
            texts: A file, a table in memory, or a list of texts or conversations. So is `calibration`.
        """
        return self._start(MonitorSettings, result=result, texts=texts, **options)

    @takes(TransferSettings, JobOptions)
    def transfer(
        self, result: RemoteJob[Any] | str, dataset: Any, **options: Any
    ) -> RemoteJob[TransferOutcome]:
        """Queue the scoring of a stored probe on a second labelled dataset.

        Args:
            result: A finished probe: its job, or its id.
            dataset: A path, a name, an upload's id, or a table in memory.
        """
        return self._start(TransferSettings, result=result, dataset=dataset, **options)

    @takes(AnswerSettings, JobOptions)
    def answer(self, questions: Any, **options: Any) -> RemoteJob[AnswerOutcome]:
        """Queue the labelling of questions by a model's answers.

        Args:
            questions: A file, an upload's id, or a table in memory.
        """
        return self._start(AnswerSettings, questions=questions, **options)

    @takes(StudySettings, JobOptions)
    def study(self, source: str | os.PathLike[str] | None = None, **options: Any) -> RemoteJob[StudyOutcome]:
        """Queue a study.

        Args:
            source: A TOML file or a name such as "paper", whose fields those given here beat.
        """
        in_file = study_fields(os.fspath(source)) if source else {}
        return self._start(StudySettings, **in_file | options)

    @takes(TaggerSettings, JobOptions)
    def train_tagger(self, target: str | os.PathLike[str], **options: Any) -> RemoteJob[TaggerOutcome]:
        """Queue a tagger's training. Later requests name the tagger by this job's id.

        Args:
            target: The treebank of the language to tag.
        """
        return self._start(TaggerSettings, target=target, **options)

    @takes(EvaluationSettings, JobOptions)
    def evaluate_tagger(
        self, tagger: str, dataset: Any = None, **options: Any
    ) -> RemoteJob[EvaluationOutcome]:
        """Queue the scoring of a trained tagger against a treebank.

        Args:
            tagger: The id of the job that trained the tagger, or its folder on the server.
            dataset: A path, a name, an upload's id, or a table in memory.
        """
        return self._start(EvaluationSettings, tagger=tagger, dataset=dataset, **options)

    @takes(TaggingSettings, JobOptions)
    def tag(self, tagger: str, file: str | os.PathLike[str], **options: Any) -> RemoteJob[TaggingOutcome]:
        """Queue the tagging of a file. The answer is the job's artifact tagged.conllu.

        Args:
            tagger: The id of the job that trained the tagger, or its folder on the server.
            file: CoNLL-U, or one tokenised sentence on each line.
        """
        return self._start(TaggingSettings, tagger=tagger, file=file, **options)

    def _start(
        self,
        model: type[Settings],
        /,
        *,
        idempotency_key: str | None = None,
        time_limit: int | None = None,
        upload: bool = True,
        **fields: Any,
    ) -> RemoteJob[Any]:
        filing, request = split_filing(self._as_request(model, fields))
        status = self._post(
            JobStatus,
            kind_of(model).route,
            model,
            request,
            upload,
            filing.model_dump(exclude_defaults=True),
            params={"time_limit": time_limit},
            headers={"Idempotency-Key": quote(idempotency_key or uuid.uuid4().hex)},
        )
        return self._handle(status)

    def _post(
        self,
        answer: type[Document],
        route: str,
        model: type[Settings],
        request: dict[str, Any],
        upload: bool,
        filing: dict[str, Any] | None = None,
        **options: Any,
    ) -> Document:
        settings = parse_settings(model, request)
        if upload:
            with self._connection.progress() as progress:
                settings = Uploader(self._connection, progress).with_uploads(settings)
            request = settings.model_dump(mode="json", exclude_unset=True)
        try:
            return self._connection.document(answer, "POST", route, json=request | (filing or {}), **options)
        except ServiceError as refusal:
            raise explain_missing_path(refusal, request) if upload else refusal from None

    def upload(self, path: Any) -> StoredUpload:
        """Send a dataset's folder, an archive, one file or data in memory, unless the server has it."""
        with self._connection.progress() as progress:
            uploader = Uploader(self._connection, progress)
            if isinstance(path, str | os.PathLike):
                return uploader.upload(os.fspath(path))
            return uploader.upload_from_memory(path)

    def job(self, job_id: str) -> RemoteJob[Any]:
        """A job of any kind, by its id."""
        return self._handle(self._connection.document(JobStatus, "GET", f"/jobs/{quote(job_id, safe='')}"))

    def jobs(
        self,
        kind: str | None = None,
        *,
        state: str | None = None,
        dataset: str | None = None,
        model: str | None = None,
        parent_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, str] | None = None,
        limit: int | None = None,
    ) -> Iterator[RemoteJob[Any]]:
        """The jobs that pass every filter given, newest first.

        Args:
            kind: Such as "probe" or "study".
            state: One of queued, running, succeeded, failed and cancelled.
            dataset: As the request named it, or by its upload's, file's or folder's name.
            model: Likewise.
            parent_id: A study's id, for its members.
            name: The name that the job was given.
            tags: The job must have them all.
            limit: How many jobs to fetch in one request. The iterator goes on to the next.
        """
        if kind is not None and kind not in KINDS:
            raise DimprobeError(f"No kind of job is called {kind!r}. The kinds are: {', '.join(KINDS)}.")
        filters = {"state": state, "dataset": dataset, "model": model, "parent_id": parent_id, "name": name}
        query = {**filters, "limit": limit, "tag": [f"{tag}={value}" for tag, value in (tags or {}).items()]}
        route, cursor = KINDS[kind].route if kind else "/jobs", None
        while True:
            page = self._connection.document(JobPage, "GET", route, params={**query, "cursor": cursor})
            yield from map(self._handle, page.items)
            if not (cursor := page.next_cursor):
                return

    def rerun(self, job: RemoteJob[Any] | str) -> RemoteJob[Any]:
        """Queue a new job with the settings of one that has succeeded. Its `changes()` say what differs."""
        past = self.job(job) if isinstance(job, str) else job
        route = f"{KINDS[past.last_status.kind].route}/{past.id}/rerun"
        key = {"Idempotency-Key": uuid.uuid4().hex}
        return self._handle(self._connection.document(JobStatus, "POST", route, headers=key))

    def delete(
        self, *ids: RemoteJob[Any] | str, older_than_days: float | None = None, dry_run: bool = False
    ) -> Deletion:
        """Delete jobs and uploads, with their files and their MLflow runs.

        Args:
            ids: Jobs, or the ids of jobs and uploads.
            older_than_days: In place of ids, all that are this old and not in use.
            dry_run: Only say what would be deleted.
        """
        request = {"ids": list(map(_id_of, ids)), "older_than_days": older_than_days, "dry_run": dry_run}
        return self._connection.document(Deletion, "POST", "/deletions", json=as_json(request))

    def compare(self, jobs: Iterable[PastProbe]) -> Comparison:
        """Pull the results of finished probes and studies. Each is a job, its id, or a folder of its files."""
        found = [find(self, job, PROBE.name, STUDY.name) for job in jobs]
        return comparison_of(found, results_of(found))

    def paired_test(
        self,
        first: PastProbe,
        second: PastProbe,
        *,
        attribute: str | None = None,
        layers: tuple[int, int] | None = None,
        k: int | None = None,
    ) -> "list[PairedResult]":
        """Test the first probe against the second on the same test examples, for each attribute of both.

        Args:
            first: A job, its id, or a folder of its files.
            second: Likewise.
            attribute: Compare only this attribute.
            layers: The layer of the first, and that of the second.
            k: Compare at this many dimensions. Default: as many as both have.
        """
        from probing.outcomes.comparison import paired_tests  # noqa: PLC0415 (SciPy)

        one, other = (probe_of(find(self, probe, PROBE.name)) for probe in (first, second))
        return paired_tests(one, other, attribute=attribute, layers=layers, k=k)

    def _handle(self, status: JobStatus) -> RemoteJob[Any]:
        if status.kind not in KINDS:
            raise ServiceError(f"Job {status.id} is of a kind, {status.kind}, that needs a newer dimprobe.")
        kind = KINDS[status.kind]
        return RemoteJob(self._connection, kind.route, kind.outcome_model, status)


def _id_of(value: Any) -> Any:
    """A job's handle stands for its id. Anything else stays."""
    return value.id if isinstance(value, RemoteJob) else value


def find(client: Client, past: PastProbe, *kinds: str) -> Path | RemoteJob[Any]:
    """A past probe's folder, or its job as it stands now, which must be of one of these kinds."""
    if isinstance(past, os.PathLike) or (isinstance(past, str) and not stands_for_job(past)):
        return Path(past).expanduser()
    # A job that has succeeded and is logged has nothing new to say.
    job = past if isinstance(past, RemoteJob) else client.job(str(past))
    if job is past and (job.last_status.state, job.last_status.tracking) != ("succeeded", "logged"):
        job.status()
    if job.last_status.kind not in kinds:
        raise DimprobeError(
            f"Job {job.id} is of the kind {job.last_status.kind}. Give a {' or a '.join(kinds)}."
        )
    return job
