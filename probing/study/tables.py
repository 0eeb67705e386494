"""A study's results and overlaps as files. Light: no matplotlib."""

from pathlib import Path

from probing.report.tables import summary_rows, tidy_rows, to_csv
from probing.study.outcome import StudyOutcome


def write_study_tables(outcome: StudyOutcome, folder: Path) -> None:
    (folder / "summary.json").write_text(outcome.summary.model_dump_json(indent=1), encoding="utf-8")
    overlaps = [
        {
            **family.model_dump(exclude={"pairs"}),
            **dict(pair),
            "dimensions": " ".join(map(str, pair.dimensions)),
        }
        for family in outcome.summary.overlaps
        for pair in family.pairs
    ]
    tables = {
        "curves": tidy_rows(outcome.results),
        "results": summary_rows(outcome.results),
        "overlap": overlaps,
    }
    for name, rows in tables.items():
        if rows:
            (folder / f"{name}.csv").write_text(to_csv(rows), encoding="utf-8", newline="")
