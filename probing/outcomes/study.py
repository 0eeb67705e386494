"""What a study found: its probes' results, and how they compare."""

from collections.abc import Iterator, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import PrivateAttr

from probing.io.disk import replacing
from probing.outcomes.base import Metrics, Outcome
from probing.outcomes.probe import ProbeOutcome, layer_key
from probing.report.rows import Row, probed_at, tidy_rows, to_csv, write_csv
from probing.report.study_tables import (
    MainTable,
    as_latex,
    mean_curves,
    means_table,
    omitted,
    study_tables,
    transfer_tables,
)
from probing.report.verdict import MODEL_LABELLED, noun_of, verdict
from probing.report.view import Table, View
from probing.schema import migrations
from probing.schema.fields import migrating
from probing.stats.aggregates import group_by, mean_curve, steps_to_reach
from probing.studies.request import StudySettings
from probing.studies.summary import StudyResult, StudySummary, at_last_step
from probing.wording import COMPARISONS, counted_as

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STUDY_FILE = "study.json"


class StudyOutcome(Outcome):
    format_version: Literal[3] = 3
    settings: StudySettings
    results: list[StudyResult]
    summary: StudySummary

    _migrate = migrating(migrations.study_outcome_2, migrations.outcome_3)
    # The outcomes of the members that succeeded, by their numbers. Only writing the report needs them.
    _members: dict[int, ProbeOutcome] = PrivateAttr({})

    def view(self) -> View:
        main, summary = MainTable(self), self.summary
        headings = [name for _, names in main.column_groups for name in names]
        tables = [
            Table(
                [dict(zip(headings, main.cells(line), strict=True)) for line in block],
                title=main.heading(block),
                caption=main.caption if block is main.blocks[-1] else "",
            )
            for block in main.blocks
        ]
        tables += transfer_tables(main)
        if len(summary.means) < len(self.results):
            tables.append(means_table(self))
        findings = [
            text
            for attribute in main.attributes[1:]
            for text in (*_contests(main, attribute), *main.findings(attribute))
        ]
        if any(result.model_labelled for result in self.results):
            findings.append(MODEL_LABELLED)
        findings += [*omitted("Skipped", summary.skipped), *omitted("Failed", summary.failed)]
        remarks = list(self.notes)
        if warned := sum(bool(result.warnings) for result in self.results):
            remarks.append(f"Warning: {warned} of the results have warnings, which the report lists.")
        heading = f"{self.settings.name}: {counted_as(len(self.results), 'result')}"
        return View(_verdict(main), heading, tables, findings, remarks)

    def rows(self) -> list[Row]:
        """One for each result and step."""
        return tidy_rows(self.results)

    def figures(self) -> "dict[str, Figure]":
        from probing.report.pages import study_pictures  # noqa: PLC0415 (Matplotlib)

        return {f"figures/{name}.pdf": each.draw() for name, each in study_pictures(MainTable(self)).items()}

    def metrics(self) -> Metrics:
        summary = self.summary
        counts: dict[str, Sized] = {
            "results": self.results,
            "failed": summary.failed,
            "skipped": summary.skipped,
        }
        found: Metrics = {(name,): len(each) for name, each in counts.items()}
        for means in summary.means:
            layer = layer_key(probed_at(self.results, means.series, means.layer))
            found |= {
                (f"mean_{score.name}", means.series, layer): curve
                for score, curve in mean_curves(means).items()
            }
        return found

    def tags(self) -> dict[str, Any]:
        return {"model_labelled": any(result.model_labelled for result in self.results)}

    def data_used(self) -> dict[str, str]:
        return {result.dataset: result.data_hash for result in self.results}

    def with_members(self, members: dict[int, ProbeOutcome]) -> Self:
        self._members = members
        return self

    def member_files(self, member: int) -> Path:
        return self._members[member].files()

    def write(self, folder: Path) -> None:
        from probing.report.pages import study_page  # noqa: PLC0415 (Matplotlib)

        self.write_tables(folder)
        if self.results:
            table = MainTable(self)
            write_csv(folder / "table.csv", list(table.rows()))
            (folder / "table.tex").write_text(as_latex(table), encoding="utf-8")
        self._write_report(
            "study.html",
            folder,
            f"Study: {self.settings.name}".removesuffix(": study"),
            **study_page(self, folder),
        )

    def write_tables(self, folder: Path) -> None:
        """The files that hold MLflow's run ids. Each is replaced in one step, since somebody may be reading it."""
        texts = {f"{name}.csv": to_csv(rows) for name, rows in study_tables(self).items() if rows}
        texts |= {"summary.json": self.summary.model_dump_json(indent=1), STUDY_FILE: self.model_dump_json()}
        for name, text in texts.items():
            with replacing(folder / name, alone=True) as draft:
                draft.write_text(text, encoding="utf-8", newline="")


def _verdict(main: MainTable) -> list[str]:
    """For each model, how few dimensions suffice; and for the first attribute, whether datasets share them."""
    if not main.chosen:
        return ["The study has no results."]
    sentences = []
    for line, results in group_by(at_last_step(main.chosen), lambda each: each.line).items():
        if len(results) == 1:
            sentences.append(f"{line}: {verdict(results[0])}")
            continue
        lead, noun = results[0].headlines[0], noun_of(results[0])
        alike = [each for each in results if each.headlines[0] == lead]
        curve = mean_curve(alike, lead.name)
        count = steps_to_reach(curve, 95) or len(curve)
        mean = f"{line}, on average over {counted_as(len(alike), 'result')}"
        all_of_them = f"; all {len(curve)} give {curve[-1]:z.2f}" if count < len(curve) else ""
        sentences.append(
            f"{mean}: {lead.label} is {curve[count - 1]:z.2f} with {counted_as(count, noun)}{all_of_them}."
        )
    return [*_contests(main, main.attributes[0]), *sentences, *main.findings(main.attributes[0])]


def _contests(main: MainTable, attribute: str) -> Iterator[str]:
    """Which series holds more of the attribute, by the paired tests."""
    own = [each for each in main.outcome.summary.contests if each.attribute == attribute]
    for (series, rival), tests in group_by(own, lambda each: (each.series, each.rival)).items():
        signs = [each.difference.sign if each.is_clear else 0 for each in tests]
        if len(tests) > 1:
            wins = f"{signs.count(1)} of {len(tests)} datasets, and worse on {signs.count(-1)}"
            yield f"For {attribute}, {series} is clearly better than {rival} on {wins}."
            continue
        gap = tests[0].difference
        how = COMPARISONS[signs[0]]
        yield (
            f"For {attribute}, {series} is {how} {rival}: {tests[0].score} {gap.estimate:+z.2f} on the same test "
            f"examples (95% interval {gap.low:z.2f} to {gap.high:z.2f})."
        )
