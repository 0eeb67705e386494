"""Results as tables for people to read."""

from collections.abc import Mapping, Sequence
from functools import partial, singledispatch

import click
from pydantic import BaseModel

from probing.data.eligibility import counted
from probing.data.inspection import Inspection
from probing.progress import in_words
from probing.report.card_view import cards_view
from probing.report.patch_view import patch_view
from probing.report.probe.view import probe_view
from probing.report.rows import prediction_rows, to_csv
from probing.report.steer.view import steer_view
from probing.report.study.view import omitted, study_view
from probing.report.view import View, left_out
from probing.schema.applications import ApplyOutcome
from probing.schema.cards import CardsOutcome
from probing.schema.patches import PatchOutcome
from probing.schema.results import ProbeOutcome
from probing.schema.steering import SteerOutcome
from probing.schema.tagger_jobs import (
    CONFIDENT,
    SCORE_NAMES,
    EvaluationOutcome,
    Scores,
    TaggerOutcome,
    TaggingOutcome,
)
from probing.studies.plan import StudyPlan
from probing.studies.summary import StudyOutcome
from service.documents import JobStatus
from service.terminal import print_json, print_table, remark, say


def show(document: BaseModel, as_json: bool = False) -> None:
    (print_json if as_json else print_for_people)(document)


@singledispatch
def print_for_people(document: BaseModel) -> None:
    raise TypeError(f"No printer is registered for {type(document).__name__}.")


@print_for_people.register
def _print_probe(outcome: ProbeOutcome) -> None:
    _print_view(probe_view(outcome.results, outcome.settings, outcome.skipped, outcome.notes, outcome.unit))


@print_for_people.register
def _print_predictions(outcome: ApplyOutcome) -> None:
    # UTF-8, whatever the terminal is.
    click.echo(to_csv(prediction_rows(outcome.predictions, outcome.unit)).encode(), nl=False)
    _print_notes(outcome.notes)


@print_for_people.register
def _print_cards(outcome: CardsOutcome) -> None:
    _print_view(cards_view(outcome.results, outcome.notes))


@print_for_people.register
def _print_patching(outcome: PatchOutcome) -> None:
    _print_view(patch_view(outcome))


@print_for_people.register
def _print_steering(outcome: SteerOutcome) -> None:
    _print_view(steer_view(outcome))


@print_for_people.register
def _print_study(outcome: StudyOutcome) -> None:
    _print_view(study_view(outcome))


@print_for_people.register
def _print_training(outcome: TaggerOutcome) -> None:
    sentences = outcome.sentences
    say(
        f"{' → '.join(outcome.languages)} · {sentences['source']:,} source and {sentences['target']:,} target "
        f"sentences · kept epoch {outcome.best_epoch} of {len(outcome.epochs)}\n"
    )
    _print_tagger_scores(outcome.scores_by_split())
    _print_notes(outcome.notes)


@print_for_people.register
def _print_evaluation(outcome: EvaluationOutcome) -> None:
    say(f"{outcome.settings.treebank} · language {outcome.language}\n")
    _print_tagger_scores({outcome.split: outcome.scores})
    say()
    print_table(["Category", "F1"], outcome.scores.category_f1.items())
    _print_notes(outcome.notes)


@print_for_people.register
def _print_tagging(outcome: TaggingOutcome) -> None:
    """On stderr: stdout is for the CoNLL-U."""
    remark(f"Tagged {outcome.words:,} words in {outcome.sentences:,} sentences, as {outcome.language}.")
    _print_notes(outcome.notes)


@print_for_people.register
def _print_plan(plan: StudyPlan) -> None:
    print_table(
        ["Dataset", "Series", "Model", "Layers", "Attributes", "Seed"],
        [
            [
                *(probe.treebank_name, probe.series, probe.model),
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
    say(f"{inspection.treebank}, language {inspection.language or 'unknown'}")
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
        "Dataset": job.treebank_name,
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


def _print_view(view: View) -> None:
    if view.heading:
        say(f"{view.heading}\n")
    for table in view.tables:
        if table.title:
            say(table.title)
        print_table(table.headings, table.plain_rows())
        say(f"\n{table.caption}\n" if table.caption else "")
    for finding in view.findings:
        say(finding)
    _print_notes(view.remarks)
    if view.hint:
        # After whatever the command still has to say of its job and its files.
        click.get_current_context().call_on_close(partial(remark, view.hint[0]))


def _print_notes(notes: Sequence[str]) -> None:
    for note in notes:
        remark(note)


def _joined(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))


def _print_tagger_scores(by_split: Mapping[str, Scores]) -> None:
    print_table(
        ["Split", "Words", *SCORE_NAMES.values(), "New bundles right"],
        [
            [split, each.words, *each.headline().values(), f"{each.new_bundles_right} of {each.new_bundles}"]
            for split, each in by_split.items()
        ],
    )
    split, last = [*by_split.items()][-1]
    if last.confident_precision is not None:
        say(
            f"\nOn {split}, {last.confident_share:.0%} of the labels have a confidence of {CONFIDENT} or more, "
            f"and {last.confident_precision:.1%} of those are right."
        )
