"""The tagger's three jobs: training, scoring and tagging."""

from pathlib import PurePath
from typing import TYPE_CHECKING, ClassVar

from probing.schema.fields import Input
from probing.schema.tagger_jobs import (
    RESULT_FILE,
    SCORE_NAMES,
    TAGGED_FILE,
    EvaluationOutcome,
    EvaluationSettings,
    Scores,
    TaggerOutcome,
    TaggerSettings,
    TaggingOutcome,
    TaggingSettings,
)
from tasks.artifacts import rewrite
from tasks.inputs import reference
from tasks.kinds.kind import Finished, Kind, Role
from tasks.tracking.keys import key
from tasks.tracking.runs import Run

if TYPE_CHECKING:
    from tasks.running.workspace import Workspace


class TrainingKind(Kind[TaggerSettings, TaggerOutcome]):
    settings_model = TaggerSettings
    outcome_model = TaggerOutcome
    input_fields: ClassVar[dict[str, Role]] = {"target": "treebank", "source": "treebank", "encoder": "model"}
    resumes = True

    def device(self, settings: TaggerSettings) -> str:
        return settings.device

    def title(self, settings: TaggerSettings) -> str:
        treebanks = [PurePath(treebank).name for treebank in (settings.source, settings.target) if treebank]
        return f"tagger · {' → '.join(treebanks)}"

    def run(self, settings: TaggerSettings, workspace: "Workspace") -> TaggerOutcome:
        from probing.tagger.card import enclose_encoder
        from probing.tagger.training import train_tagger

        workspace.restore_checkpoint()
        if (workspace.folder / RESULT_FILE).exists():
            # An earlier attempt stored everything, and died before it could report success.
            return TaggerOutcome.model_validate_json((workspace.folder / RESULT_FILE).read_bytes())
        outcome = train_tagger(
            self.with_inputs(settings, workspace.locate),
            workspace.folder,
            workspace.progress,
            allow_pickle=workspace.allow_pickle,
            on_checkpoint=workspace.save_checkpoint,
        )
        if settings.encoder and reference(Input("encoder", settings.encoder, "model")):
            # Where an upload lay on this worker is of no use to the next.
            enclose_encoder(workspace.folder)
        outcome = outcome.model_copy(update={"settings": settings})
        rewrite(workspace.folder / RESULT_FILE, outcome.model_dump_json(indent=1))
        return outcome

    def log(self, finished: Finished[TaggerOutcome], run: Run) -> None:
        outcome = finished.outcome
        run.tags(outcome.model_dump(include={"data_hash", "encoder_revision"}))
        run.tags({"language": outcome.languages[-1], "notes": " ".join(outcome.notes) or None})
        run.curve("loss", [epoch.loss for epoch in outcome.epochs])
        for metric in SCORE_NAMES:
            run.curve(f"epoch_dev_{metric}", [epoch.dev.headline()[metric] for epoch in outcome.epochs])
        run.metrics({"best_epoch": outcome.best_epoch})
        run.metrics({f"{part}_sentences": count for part, count in outcome.sentences.items()})
        for split, scores in outcome.scores_by_split().items():
            _log_scores(run, split, scores)
        run.artifacts(finished.folder)


class EvaluationKind(Kind[EvaluationSettings, EvaluationOutcome]):
    settings_model = EvaluationSettings
    outcome_model = EvaluationOutcome
    input_fields: ClassVar[dict[str, Role]] = {"tagger": "tagger", "treebank": "treebank"}

    def device(self, settings: EvaluationSettings) -> str:
        return settings.device

    def title(self, settings: EvaluationSettings) -> str:
        return f"tagger's scores · {PurePath(settings.treebank).name}"

    def run(self, settings: EvaluationSettings, workspace: "Workspace") -> EvaluationOutcome:
        from probing.tagger.evaluation import evaluate_tagger

        located = self.with_inputs(settings, workspace.locate)
        outcome = evaluate_tagger(located, workspace.progress, allow_pickle=workspace.allow_pickle)
        outcome = outcome.model_copy(update={"settings": settings})
        rewrite(workspace.folder / RESULT_FILE, outcome.model_dump_json(indent=1))
        return outcome

    def log(self, finished: Finished[EvaluationOutcome], run: Run) -> None:
        outcome = finished.outcome
        run.tags({"language": outcome.language, "notes": " ".join(outcome.notes) or None})
        _log_scores(run, outcome.split, outcome.scores)
        run.artifacts(finished.folder)


class TaggingKind(Kind[TaggingSettings, TaggingOutcome]):
    settings_model = TaggingSettings
    outcome_model = TaggingOutcome
    input_fields: ClassVar[dict[str, Role]] = {"tagger": "tagger", "file": "file"}

    def device(self, settings: TaggingSettings) -> str:
        return settings.device

    def title(self, settings: TaggingSettings) -> str:
        return f"tagging · {PurePath(settings.file).name}"

    def run(self, settings: TaggingSettings, workspace: "Workspace") -> TaggingOutcome:
        from probing.tagger.tagging import tag_file

        located = self.with_inputs(settings, workspace.locate)
        with (workspace.folder / TAGGED_FILE).open("w", encoding="utf-8") as output:
            outcome = tag_file(located, output, workspace.progress, allow_pickle=workspace.allow_pickle)
        return outcome.model_copy(update={"settings": settings})

    def log(self, finished: Finished[TaggingOutcome], run: Run) -> None:
        outcome = finished.outcome
        run.tags({"language": outcome.language, "model_labelled": "true"})
        run.tags({"notes": " ".join(outcome.notes) or None})
        run.metrics(outcome.model_dump(include={"sentences", "words"}))
        run.artifacts(finished.folder)


def _log_scores(run: Run, split: str, scores: Scores) -> None:
    run.metrics({f"{split}_{name}": value for name, value in scores.totals().items()})
    run.metrics({key(f"{split}_f1", category): f1 for category, f1 in scores.category_f1.items()})
