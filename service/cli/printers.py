"""Results as tables for people to read."""

from collections.abc import Sequence
from functools import singledispatch

import click
from pydantic import BaseModel

from probing.data.eligibility import counted
from probing.data.inspection import Inspection
from probing.outcomes.apply import ApplyOutcome
from probing.outcomes.base import Outcome
from probing.outcomes.tagger import TaggingOutcome
from probing.progress import in_words
from probing.report.rows import to_csv
from probing.report.study.view import omitted
from probing.report.view import left_out
from probing.studies.plan import StudyPlan
from service.documents import JobStatus
from service.terminal import print_json, print_table, remark, say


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
