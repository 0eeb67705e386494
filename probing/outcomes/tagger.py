"""What a tagger's three kinds of job return: training, scoring and tagging."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from probing.io.disk import write_record
from probing.outcomes.base import Metrics, Outcome
from probing.report.rows import Row
from probing.report.view import Table, View
from probing.schema import migrations
from probing.schema.fields import migrating
from probing.schema.tagger_jobs import (
    CONFIDENT,
    RESULT_FILE,
    SCORE_NAMES,
    Epoch,
    EvaluationSettings,
    TaggerSettings,
    TaggingScores,
    TaggingSettings,
)


class TaggerOutcome(Outcome):
    """What training found: `result.json` beside the model."""

    format_version: Literal[2] = 2
    settings: TaggerSettings
    languages: list[str]
    """The target comes last."""
    data_hash: str
    encoder_revision: str | None
    sentences: dict[str, int]
    """In source, target, dev and test."""
    epochs: list[Epoch]
    best_epoch: int
    """The epoch whose weights were kept."""
    dev: TaggingScores
    test: TaggingScores | None
    """None where the target has no test split."""

    def scores_by_split(self) -> dict[str, TaggingScores]:
        return {"dev": self.dev, **({"test": self.test} if self.test else {})}

    _migrate = migrating(migrations.outcome_2)

    def view(self) -> View:
        heading = (
            f"{' → '.join(self.languages)} · {self.sentences['source']:,} source and {self.sentences['target']:,} "
            f"target sentences · kept epoch {self.best_epoch} of {len(self.epochs)}"
        )
        return _scores_view(self.scores_by_split(), heading, self.notes)

    def rows(self) -> list[Row]:
        return [{"split": split, **scores.totals()} for split, scores in self.scores_by_split().items()]

    def write(self, folder: Path) -> None:
        """Training itself writes the tagger and its figures."""
        write_record(folder / RESULT_FILE, self)

    def metrics(self) -> Metrics:
        found: Metrics = {("loss",): [epoch.loss for epoch in self.epochs], ("best_epoch",): self.best_epoch}
        found |= {
            (f"epoch_dev_{name}",): [each.dev.headline()[name] for each in self.epochs]
            for name in SCORE_NAMES
        }
        found |= {(f"{part}_sentences",): count for part, count in self.sentences.items()}
        return found | _scores_metrics(self.scores_by_split())

    def tags(self) -> dict[str, Any]:
        return self.model_dump(include={"data_hash", "encoder_revision"}) | {"language": self.languages[-1]}


class EvaluationOutcome(Outcome):
    format_version: Literal[2] = 2
    settings: EvaluationSettings
    language: str
    split: str
    scores: TaggingScores

    _migrate = migrating(migrations.outcome_2)

    def view(self) -> View:
        view = _scores_view(
            {self.split: self.scores}, f"{self.settings.dataset} · language {self.language}", self.notes
        )
        categories = Table([{"Category": name, "F1": f1} for name, f1 in self.scores.category_f1.items()])
        return replace(view, tables=[*view.tables, categories])

    def rows(self) -> list[Row]:
        return [{"split": self.split, **self.scores.totals()}]

    def write(self, folder: Path) -> None:
        write_record(folder / RESULT_FILE, self)

    def metrics(self) -> Metrics:
        return _scores_metrics({self.split: self.scores})

    def tags(self) -> dict[str, Any]:
        return {"language": self.language}


class TaggingOutcome(Outcome):
    format_version: Literal[1] = 1
    settings: TaggingSettings
    language: str
    sentences: int
    words: int

    def view(self) -> View:
        verdict = f"Tagged {self.words:,} words in {self.sentences:,} sentences, as {self.language}."
        return View([verdict], "", [], remarks=self.notes)

    def rows(self) -> list[Row]:
        return [self.model_dump(include={"language", "sentences", "words"})]

    def write(self, folder: Path) -> None:
        """There is nothing more: tagged.conllu is written as the words are tagged."""

    def metrics(self) -> Metrics:
        return {("sentences",): self.sentences, ("words",): self.words}

    def tags(self) -> dict[str, Any]:
        return {"language": self.language, "model_labelled": True}


def _scores_view(by_split: Mapping[str, TaggingScores], heading: str, notes: list[str]) -> View:
    rows: list[dict[str, Any]] = [
        {"Split": split, "Words": each.words}
        | {SCORE_NAMES[name]: score for name, score in each.headline().items()}
        | {"New bundles right": f"{each.new_bundles_right} of {each.new_bundles}"}
        for split, each in by_split.items()
    ]
    split, last = list(by_split.items())[-1]
    right = f"{last.accuracy:.1%} of the words wholly right"
    verdict = f"On {split}, the tagger gets {right}, with micro F1 {last.micro_f1:.3f}."
    findings = []
    if last.confident_precision is not None:
        findings.append(
            f"On {split}, {last.confident_share:.0%} of the labels have a confidence of {CONFIDENT} or more, "
            f"and {last.confident_precision:.1%} of those are right."
        )
    return View([verdict], heading, [Table(rows)], findings, notes)


def _scores_metrics(by_split: Mapping[str, TaggingScores]) -> Metrics:
    found: Metrics = {}
    for split, scores in by_split.items():
        found |= {(f"{split}_{name}",): score for name, score in scores.totals().items()}
        found |= {(f"{split}_f1", category): f1 for category, f1 in scores.category_f1.items()}
    return found
