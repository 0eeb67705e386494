"""Where a command runs or finds its jobs, here or through the API, and how its answer is printed."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, fields
from functools import partial, singledispatch
from pathlib import Path
from typing import Any

import click
from pydantic import BaseModel

from probing.data.eligibility import counted
from probing.data.inspection import Inspection
from probing.io.output import deliver
from probing.operations.context import with_folders_anchored
from probing.outcomes.apply import ApplyOutcome
from probing.outcomes.base import Outcome
from probing.outcomes.tagger import TaggingOutcome
from probing.progress import Progress, in_words
from probing.report.rows import to_csv
from probing.report.study_tables import omitted
from probing.report.view import left_out
from probing.schema.applications import ApplySettings
from probing.schema.fields import Settings, parse_settings
from probing.studies.plan import StudyPlan
from service.cli.group import quick_imports
from service.cli.options import given
from service.client import connection
from service.client.client import Client
from service.client.jobs import RemoteJob
from service.documents import JobStatus
from service.terminal import Working, is_typed_at_a_prompt, print_json, print_table, remark, say
from tasks.config import Config
from tasks.job import stands_for_job
from tasks.kinds import kind_of
from tasks.network import answers
from tasks.planning import UNFILED, Filing, split_filing


def show(document: BaseModel, as_json: bool = False) -> None:
    (print_json if as_json else print_for_people)(document)


@singledispatch
def print_for_people(document: BaseModel) -> None:
    raise TypeError(f"No printer is registered for {type(document).__name__}.")


@print_for_people.register
def _print_predictions(outcome: ApplyOutcome) -> None:
    # UTF-8, whatever the terminal is.
    click.echo(to_csv(outcome.rows()).encode(), nl=False)
    _print_notes(outcome.notes)


@print_for_people.register
def _print_tagging(outcome: TaggingOutcome) -> None:
    """On stderr: stdout is for the CoNLL-U."""
    remark(outcome.verdict)
    _print_notes(outcome.notes)


@print_for_people.register
def _print_plan(plan: StudyPlan) -> None:
    print_table(
        ["Dataset", "Series", "Model", "Layers", "Attributes", "Seed"],
        [
            [
                *(probe.dataset_name, probe.series, probe.model),
                probe.layers if isinstance(probe.layers, str) else _joined(probe.layers),
                _joined(probe.attributes) or "all eligible",
                probe.seed,
            ]
            for probe in plan.probes
        ],
    )
    say(f"\nProbes: {len(plan.probes)}. Passes of a model over a dataset: at most {plan.embeddings}.")
    say(f"Downloads: {len(plan.downloads) or 'none'}.")
    for address in plan.downloads:
        say(f"  {address}")
    for line in omitted("Skipped", plan.skipped):
        say(line)


@print_for_people.register
def _print_inspection(inspection: Inspection) -> None:
    say(f"{inspection.dataset}, language {inspection.language or 'unknown'}")
    for split, size in inspection.splits.items():
        within = {"word": f"{size.sentences:,} sentences, ", "span": f"{size.sentences:,} texts, "}
        say(f"  {split}: {within.get(inspection.unit, '')}{size.words:,} {inspection.unit}s")
    rows, rule = [], f"needs {inspection.min_types} {counted(inspection.unit)} in each split"
    for attribute, values in inspection.counts.items():
        for value, counts in values.items():
            sizes = [
                f"{counts[split].tokens}/{counts[split].types}" if split in counts else None
                for split in inspection.splits
            ]
            verdict = inspection.left_out.get(attribute, {}).get(value, "kept")
            rows.append([attribute, value, *sizes, verdict.removeprefix(f"{rule}; ")])
    if rows:
        say(
            f"\n{'Tokens' if inspection.unit == 'word' else 'Examples'}/{counted(inspection.unit)}. A value {rule}."
        )
        print_table(["Attribute", "Value", *inspection.splits, "Kept, or why not"], rows)
    say()
    for attribute, kept in inspection.eligible.items():
        say(f"Eligible: {attribute} ({_joined(kept)})")
    if inspection.on_request:
        say(f"Counted only when named with --attribute: {_joined(inspection.on_request)}")
    _print_notes([*left_out(inspection.skipped, inspection.unit), *inspection.notes])


@print_for_people.register
def _print_status(job: JobStatus) -> None:
    share = f" ({job.progress.done / job.progress.total:.0%})" if job.progress.total else ""
    lines = {
        "Job": f"{job.id} ({job.kind})",
        "Name": job.name,
        "Tags": ", ".join(f"{name}={value}" for name, value in job.tags.items()),
        "Rerun of": job.rerun_of,
        "State": job.state,
        "Stage": job.stage and not job.state.is_final and in_words(job.stage) + share,
        "Waiting": job.waiting,
        "Probes": ", ".join(f"{count} {state}" for state, count in job.members.items()),
        "Dataset": job.dataset_name,
        "Model": job.model,
        "Attempts": job.attempts,
        "Error": job.error,
        "Report": job.report_url,
        "MLflow": f"behind: {job.tracking_error}" if job.tracking_error else job.mlflow_url or job.run_id,
        "Curves": job.curves_url,
    }
    for label, text in lines.items():
        if text:
            say(f"{label:<9} {text}")


@print_for_people.register
def _print_outcome(outcome: Outcome) -> None:
    view = outcome.view()
    say("\n".join(view.verdict))
    if view.heading:
        say(f"\n{view.heading}")
    for table in view.tables:
        if table.title:
            say(f"\n{table.title}")
        print_table(table.headings, table.plain_rows())
        if table.caption:
            say(table.caption)
    if view.findings:
        say("\n" + "\n".join(view.findings))
    _print_notes(view.remarks)


def _print_notes(notes: Sequence[str]) -> None:
    for note in notes:
        remark(note)


def _joined(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))


@dataclass(frozen=True)
class Place:
    """The options that say where a job runs and where its answer goes. A command may offer only some."""

    submit: bool = False
    wait: bool = False
    url: str | None = None
    allow_pickle: bool = False
    out: Path | None = None
    as_json: bool = False
    filing: Filing = UNFILED
    """The name and tags of work done here. For the API they stay in the request."""

    def __post_init__(self) -> None:
        """Refuse options that would have no effect where the work runs."""
        self.refuse_with_submit("--allow-pickle", self.allow_pickle)
        if (self.wait or self.url) and not self.submit:
            raise click.UsageError("--wait and --url are for work sent to the API. Add --submit.")

    def refuse_with_submit(self, flag: str, is_set: bool) -> None:
        if self.submit and is_set:
            raise click.UsageError(f"{flag} is for work done here. Leave it out, or --submit.")

    def queue(self, start: Callable[[Client], RemoteJob[Any]]) -> None:
        """Start a job, and print its id or, with `wait`, its outcome."""
        if self.out and not self.wait:
            raise click.UsageError("There are files to copy only once the job has finished. Add --wait.")
        job = start(Client(self.url))
        if not self.wait:
            print_json(job.last_status) if self.as_json else say(job.id)
            remark(job.last_status.waiting or f"Queued. Follow it with: dimprobe results {job.id} --wait")
            return
        remark(f"Job {job.id} is queued. It goes on if you interrupt this command.")
        show(job.wait(), self.as_json)
        say_where(job, self.out)

    def queue_or_run(
        self, model: type[Settings], submit: Callable[..., RemoteJob[Any]], request: Any, fresh: bool = False
    ) -> None:
        """`submit` is the client's method for this kind of request."""
        if self.submit:
            self.queue(partial(submit, **request))
        else:
            self.run_here(parse_settings(model, request), fresh=fresh)

    def run_here(self, settings: Settings, *, fresh: bool = False, rerun_of: str | None = None) -> Any:
        """Run a job without the queue, show its outcome and return it."""
        config, settings, is_shown = Config(), with_folders_anchored(settings), False
        if self.out:
            self.out.mkdir(parents=True, exist_ok=True)  # To fail before the work, not after it.

        def show_early(outcome: Outcome) -> None:
            nonlocal is_shown
            # A closed pipe must not fail the job. It is met again below, once all is stored.
            with progress.paused(), suppress(OSError, UnicodeError):
                show(outcome)
                is_shown = True

        # Predictions are piped on, and take less time than MLflow does to open.
        is_awaited = is_typed_at_a_prompt() or isinstance(settings, ApplySettings)
        in_background = is_awaited and not (self.out or self.as_json)
        with Working() as progress:
            with quick_imports():
                from tasks.queue.finishing import log_in_background  # noqa: PLC0415
                from tasks.worker.local import run_locally  # noqa: PLC0415 (torch)

            done = run_locally(
                config,
                kind_of(type(settings)).name,
                settings,
                _one_bar_for_members(progress),
                allow_pickle=self.allow_pickle,
                fresh=fresh,
                filing=self.filing,
                rerun_of=rerun_of,
                on_answer=None if self.as_json else show_early,  # JSON has MLflow's run ids, so it waits.
                log_later=in_background,
            )
        if in_background and not done.job.logged:
            log_in_background(done.job.id)
        folder = done.folder
        try:
            if self.out:
                folder = deliver(self.out, partial(shutil.copytree, done.folder, dirs_exist_ok=True))
        finally:  # The job keeps its answer and its files even if `--out` is refused.
            if not is_shown:
                show(done.outcome, self.as_json)
            remark(f"\nJob: {done.job.id}")
        remark(f"Files: {folder}")
        if done.job.tracking_error:
            remark(f"Warning: not in MLflow yet; the next run will add it. {done.job.tracking_error}")
        elif not done.job.logged and in_background:
            remark("MLflow: its run follows in a few seconds.")
        else:
            link = done.job.mlflow_link(config.mlflow_url)
            remark(f"MLflow: {link or f'run {done.job.run_id}, shown by `dimprobe serve`'}")
        return done.outcome


def split_place(options: Mapping[str, Any]) -> tuple[Place, dict[str, Any]]:
    """A command's options as a place, and the rest as a request."""
    request = given(options)
    chosen = {field.name: request.pop(field.name) for field in fields(Place) if field.name in request}
    if not chosen.get("submit"):
        chosen["filing"], request = split_filing(request)
    return Place(**chosen), request


def say_where(job: RemoteJob[Any], out: Path | None) -> None:
    if out:
        remark(f"Files: {job.download(out)}")
    if job.last_status.report_url:
        remark(f"Report: {job.last_status.report_url}")
    if job.last_status.mlflow_url:
        remark(f"MLflow: {job.last_status.mlflow_url}")
    if job.last_status.curves_url:
        remark(f"Curves: {job.last_status.curves_url}")


def _one_bar_for_members(progress: Progress) -> Progress:
    """While a study's members run, their own stages would make the bar start again every few seconds."""
    members_left = 0

    def report(stage: str, done: int, total: int) -> None:
        nonlocal members_left
        if stage == "members":
            members_left = total - done
        if stage == "members" or not members_left:
            progress(stage, done, total)

    return report


def is_at_home(url: str | None, job_id: str | None = None) -> bool:
    """Whether to read a job from the home folder: always for a local job, and otherwise if no API can be reached."""
    config = Config()
    if url or not (config.home / "jobs").is_dir():
        return False
    if job_id and stands_for_job(job_id):
        from service.cli.home_jobs import is_local  # noqa: PLC0415 (Flask, Celery and SQLAlchemy)

        if is_local(job_id):
            return True
    return not (config.url or answers(f"{connection.DEFAULT_URL}/healthz"))


def history(url: str | None, job_id: str | None = None) -> AbstractContextManager[Client]:
    if not is_at_home(url, job_id):
        return nullcontext(Client(url))
    from service.cli.home_jobs import private_api  # noqa: PLC0415 (Flask, Celery and SQLAlchemy)

    return private_api()
