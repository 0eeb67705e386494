"""Where a command runs or finds its jobs, here or through the API, and where its answer goes."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import click

from probing.operations.context import with_folders_anchored
from probing.outcomes.base import Outcome
from probing.progress import Progress
from probing.schema.fields import Settings, parse_settings
from service.cli.group import quick_imports
from service.cli.options import given
from service.cli.printers import show
from service.client import connection
from service.client.client import Client
from service.client.handle import RemoteJob
from service.terminal import Working, is_typed_at_a_prompt, print_json, remark, say
from tasks.config import Config
from tasks.job import stands_for_job
from tasks.kinds import kind_of
from tasks.network import answers
from tasks.planning import UNFILED, Filing, split_filing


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

        in_background = is_typed_at_a_prompt() and not (self.out or self.as_json)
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
        folder = shutil.copytree(done.folder, self.out, dirs_exist_ok=True) if self.out else done.folder
        if not is_shown:
            show(done.outcome, self.as_json)
        remark(f"\nJob: {done.job.id}\nFiles: {folder}")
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
    """Whether to read the home folder: for a local job, and for any if no API is named or at the usual address."""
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
