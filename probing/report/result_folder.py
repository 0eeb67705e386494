"""Writing the files that are kept of a probe, all but its figures and its report."""

import json
from pathlib import Path

from probing.checks.finding import Finding
from probing.io.disk import write_record
from probing.probe import saved
from probing.probe.linear import DIRECTION_FILE
from probing.report.stored import BASIS_FILE, SUMMARY_FILE, Summary, write_token_scores
from probing.schema.results import ProbeOutcome


def write_finding(finding: Finding, root: Path) -> None:
    """Into the result's own folder under `root`."""
    result, folder = finding.result, root / finding.result.folder
    folder.mkdir(parents=True, exist_ok=True)
    write_record(folder / "result.json", result)
    about = {name: str(getattr(result, name)) for name in ("attribute", "model", "model_revision")}
    about |= {"layer": str(result.layer_label), "model_labelled": json.dumps(result.model_labelled)}
    saved.to_file(
        folder / "probe.safetensors",
        finding.fit,
        finding.options.parameters,
        result.values,
        result.width,
        about,
    )
    (folder / BASIS_FILE).write_text(finding.basis.model_dump_json(), encoding="utf-8")
    (folder / DIRECTION_FILE).unlink(missing_ok=True)
    if finding.direction:
        finding.direction.save(folder / DIRECTION_FILE)
    write_token_scores(finding.scores, folder / "test_scores.csv")


def write_outcome(outcome: ProbeOutcome, root: Path) -> None:
    """What belongs to all the results."""
    for result in outcome.results:
        if result.cards:  # They are made after a result's other files may have been written.
            write_record(root / result.folder / "result.json", result)
    folders = [result.folder for result in outcome.results]
    summary = Summary(
        settings=outcome.settings, folders=folders, skipped=outcome.skipped, notes=outcome.notes
    )
    write_record(root / SUMMARY_FILE, summary)
