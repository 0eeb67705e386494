"""A probe: one treebank and one model, with all its layers and attributes."""

import time
from pathlib import PurePath
from typing import TYPE_CHECKING, ClassVar

from probing.encoders.naming import uses_gpu
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import ProbeOutcome
from tasks.artifacts import rewrite
from tasks.kinds.kind import Finished, Kind, Role
from tasks.tracking.keys import key
from tasks.tracking.results import log_result
from tasks.tracking.runs import Run

if TYPE_CHECKING:
    from tasks.running.workspace import Workspace

# A checkpoint copies every file so far, so a quick probe makes none.
_CHECKPOINT_SECONDS = 30


class ProbeKind(Kind[ProbeSettings, ProbeOutcome]):
    settings_model = ProbeSettings
    outcome_model = ProbeOutcome
    input_fields: ClassVar[dict[str, Role]] = {
        "treebank": "treebank",
        "dev_file": "file",
        "test_file": "file",
        "model": "model",
        "labels_from": "tagger",
    }

    def device(self, settings: ProbeSettings) -> str:
        gains_from_gpu = uses_gpu(settings.model) or settings.labels_from or settings.engine == "triton"
        return "cpu" if settings.device == "auto" and not gains_from_gpu else settings.device

    def title(self, settings: ProbeSettings) -> str:
        return _title(settings.treebank, settings.model)

    def run(self, settings: ProbeSettings, workspace: "Workspace") -> ProbeOutcome:
        from probing.pipeline import run_probe

        saved_at = time.monotonic()

        def save_now_and_then() -> None:
            nonlocal saved_at
            if time.monotonic() - saved_at >= _CHECKPOINT_SECONDS:
                workspace.save_checkpoint()
                saved_at = time.monotonic()

        workspace.restore_checkpoint()
        return run_probe(
            self.with_inputs(settings, workspace.locate),
            workspace.folder,
            workspace.progress,
            allow_pickle=workspace.allow_pickle,
            treebank_name=workspace.upload_name(settings.treebank),
            as_requested=settings,
            checkpoint=save_now_and_then,
        )

    def log_children(self, finished: Finished[ProbeOutcome], parent: Run) -> ProbeOutcome:
        outcome, results = finished.outcome, []
        for result in outcome.results:
            name = f"{result.attribute} · layer {result.layer} · {_title(result.treebank, result.model)}"
            with parent.child(result.folder, name).ending() as run:
                results.append(result.model_copy(update={"run_id": run.id}))
                rewrite(
                    finished.folder / result.folder / "result.json", results[-1].model_dump_json(indent=1)
                )
                log_result(run, result, outcome.settings)
                run.artifacts(finished.folder / result.folder)
        return outcome.model_copy(update={"results": results})

    def log(self, finished: Finished[ProbeOutcome], run: Run) -> None:
        outcome = finished.outcome
        for result in outcome.results:
            run.tags(result.model_dump(include={"treebank", "language", "model_revision", "data_hash"}))
            # The request may know its treebank only by an upload's id.
            run.tags({"mlflow.runName": _title(result.treebank, result.model)})
            run.tags({"model_labelled": str(result.model_labelled).lower()})
            for metric in ("lbnmi", "lba"):
                run.curve(
                    key(metric, result.attribute, f"layer {result.layer}"), getattr(result.curves, metric)
                )
        run.tags({"notes": " ".join(outcome.notes) or None})
        run.metrics({key("skipped", reason): count for reason, count in outcome.skipped.items()})
        run.artifacts(finished.folder, subfolders=False)


def _title(treebank: str, model: str) -> str:
    return f"{PurePath(treebank).name[:100]} · {PurePath(model).name[:100]}"
