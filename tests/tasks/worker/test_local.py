import csv
import json
from dataclasses import asdict
from pathlib import Path

import pytest

from probing.errors import DimprobeError
from probing.schema.probe_request import ProbeSettings
from probing.studies.request import StudySettings
from tasks.worker.local import run_locally
from tests.support.jobs import history, logged_result, runs_of, statuses
from tests.support.servers import free_port, wait_for
from tests.support.stack import TELLING_DIMENSION, tiny_request, tiny_study


def test_a_probe_is_logged_in_full(tracked, mlflow, tmp_path):
    extras = {
        "k": 6,
        "bootstrap": 20,
        "stability": 2,
        "controls": ["random_labels"],
        "rankings": ["probeless"],
    }
    settings = ProbeSettings(**tiny_request(tmp_path) | extras)
    run = run_locally(tracked.config, "probe", settings)
    (result,) = run.outcome.results
    (parent,), (child,) = runs_of(mlflow, run.job.id)
    assert (run.outcome.run_id, result.run_id) == (parent.info.run_id, child.info.run_id)
    assert statuses([parent, child]) == {"FINISHED": 2}
    assert tracked.jobs.page().jobs == [run.job]

    params, tags, metrics = child.data.params, child.data.tags, child.data.metrics
    assert set(settings.model_dump()) <= set(params) & set(parent.data.params)
    assert (params["k"], params["schema"], params["layer"]) == ("6", "ud", "0")
    assert json.loads(params["dimensions"]) == result.dimensions
    assert result.dimensions[0] == TELLING_DIMENSION
    for name in ("language", "dataset", "model", "layer", "attribute", "data_hash", "model_revision"):
        assert tags[name] == str(getattr(result, name))
    assert (metrics["lbnmi_at_2"], metrics["lba_at_6"]) == (result.curves.lbnmi[1], result.curves.lba[5])
    assert "lbnmi_at_10" not in metrics

    curves = {
        **asdict(result.curves),
        "dimension": result.dimensions,
        "nmi_low": result.intervals.low.nmi,
        "stability": result.stability.frequency,
        "control/random_labels/selectivity": result.controls["random_labels"].selectivity,
        "ranking/probeless/accuracy": result.rankings["probeless"].curves.accuracy,
    }
    for key, values in curves.items():
        assert history(mlflow, result.run_id, key) == list(enumerate(values, 1)), key
    ranking = result.rankings["probeless"]
    linear = list(zip(ranking.linear_steps, ranking.linear_nmi, strict=True))
    assert history(mlflow, result.run_id, "ranking/probeless/linear_nmi") == linear

    artifacts = {each.path for each in mlflow.list_artifacts(result.run_id)}
    assert {"result.json", "probe.safetensors", "test_scores.csv", "curves.png", "scatter.png"} <= artifacts
    assert [each.path for each in mlflow.list_artifacts(run.outcome.run_id)] == [
        "answer.pdf",
        "outcome.json",
        "report.html",
    ]
    on_disk = json.loads((run.folder / result.folder / "result.json").read_text())
    assert logged_result(mlflow, result.run_id, tmp_path / "got") == on_disk == result.model_dump(mode="json")


def test_a_run_outlasts_mlflow_and_the_next_run_logs_it(tracked, mlflow, tmp_path):
    settings = ProbeSettings(**tiny_request(tmp_path))
    down = tracked.config.model_copy(update={"tracking_uri": f"http://127.0.0.1:{free_port()}"})
    first = run_locally(down, "probe", settings)
    assert first.outcome.results[0].dimensions[0] == TELLING_DIMENSION
    assert (first.outcome.run_id, first.job.tracking) == (None, "pending")
    assert first.job.tracking_error

    run_locally(tracked.config, "probe", settings)
    assert statuses(runs_of(mlflow, first.job.id)[0]) == {"FINISHED": 1}


def test_a_long_run_shows_in_mlflow_while_it_works_and_ends_there_on_ctrl_c(
    tracked, mlflow, tmp_path, monkeypatch
):
    monkeypatch.setattr("tasks.worker.local._QUICK_SECONDS", 0)

    def progress(*_):
        (job,) = tracked.jobs.page().jobs
        if job.state == "running":
            run_id = wait_for(lambda: tracked.jobs.get(job.id).run_id, "the run")
            assert mlflow.get_run(run_id).info.status == "RUNNING"
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_locally(tracked.config, "probe", ProbeSettings(**tiny_request(tmp_path)), progress)
    (job,) = tracked.jobs.page().jobs
    assert (job.state, statuses(runs_of(mlflow, job.id)[0])) == ("cancelled", {"KILLED": 1})


def test_a_users_error_is_raised_with_its_field(tracked, tmp_path):
    with pytest.raises(DimprobeError, match="Number") as raised:
        run_locally(tracked.config, "probe", ProbeSettings(**tiny_request(tmp_path), attributes=["Mood"]))
    assert raised.value.field == "attributes"


def test_a_study_does_only_what_its_last_run_left_undone(tracked, mlflow, tmp_path):
    settings = StudySettings(**tiny_study(tmp_path, ["a", "b", "c"]))
    hidden = Path(tmp_path / "a.npy").rename(tmp_path / "hidden")

    def run(interrupt_at=None, **options):
        """The run, and the members that it probed."""
        member, probed = None, set()

        def progress(stage, done, total):
            nonlocal member
            member = done if stage == "members" else member
            if stage == "probing":
                if member == interrupt_at:
                    raise KeyboardInterrupt
                probed.add(member)

        return run_locally(tracked.config, "study", settings, progress, **options), probed

    with pytest.raises(KeyboardInterrupt):
        run(interrupt_at=2)
    partial, probed = run()
    assert probed == {2}
    assert [each.dataset for each in partial.outcome.summary.failed] == ["a"]

    hidden.rename(tmp_path / "a.npy")
    whole, probed = run()
    assert (probed, whole.outcome.summary.failed, whole.outcome.run_id) == ({0}, [], partial.outcome.run_id)
    (parent,), children = runs_of(mlflow, whole.job.id)
    finished = [child.info.run_id for child in children if child.info.status == "FINISHED"]
    with (whole.folder / "results.csv").open() as table:
        in_table = [row["run_id"] for row in csv.DictReader(table)]
    assert sorted(finished) == sorted(result.run_id for result in whole.outcome.results) == sorted(in_table)
    assert (parent.info.status, parent.data.metrics["results"], parent.data.metrics["failed"]) == (
        "FINISHED",
        3,
        0,
    )
    assert run() == (whole, set())

    # It starts again from the first member when told to, or when an input has changed.
    with pytest.raises(KeyboardInterrupt):
        run(interrupt_at=0, fresh=True)
    with pytest.raises(KeyboardInterrupt):
        run(interrupt_at=1)
    (tmp_path / "a.npy").touch()
    with pytest.raises(KeyboardInterrupt):
        run(interrupt_at=0)


def test_a_study_fails_only_when_every_member_does(tracked, tmp_path):
    settings = StudySettings(datasets=[str(tmp_path / "nowhere")])
    with pytest.raises(DimprobeError, match=r"None of the study's 1 probes succeeded.*does not exist"):
        run_locally(tracked.config, "study", settings)
