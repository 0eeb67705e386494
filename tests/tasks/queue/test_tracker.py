import re
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from probing.outcomes.probe import ProbeOutcome
from probing.schema.probe_request import ProbeSettings
from probing.schema.results import Effect, Intervention
from probing.studies.request import StudySettings
from tasks.kinds import with_run_id
from tasks.queue.tracker import Tracker, outcome_with_ids
from tests.support.jobs import add_job, add_study, claim, history, runs_of, statuses
from tests.support.planted import run_into, study_of
from tests.support.servers import wait_for
from tests.support.stack import tiny_request


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probed")
    return run_into(folder / "files", ProbeSettings(**tiny_request(folder))), folder / "files"


@pytest.fixture
def succeed(tracked, probed):
    """Ends a job with the files of a real probe, and with these changes to its result."""

    def end(job=None, **changes):
        outcome, files = probed
        job = job or add_job(tracked, settings=outcome.settings)
        lease = claim(tracked, job)
        tracked.artifacts.save(lease, shutil.copytree(files, tracked.scratch / uuid.uuid4().hex))
        results = [result.model_copy(update=changes) for result in outcome.results]
        tracked.leases.succeed(lease, outcome.model_copy(update={"results": results}).model_dump_json())
        return job

    return end


class Death(BaseException):
    pass


def die_after(monkeypatch, client, method, calls):
    """The call reaches MLflow, and then nothing more runs: no handler, no release of the lease."""
    real, left = getattr(client, method), iter(range(calls - 1, -1, -1))

    def dying(*arguments, **options):
        answer = real(*arguments, **options)
        if next(left) == 0:
            raise Death
        return answer

    monkeypatch.setattr(client, method, dying)


@pytest.mark.parametrize(
    ("method", "calls"),
    [("create_run", 1), ("create_run", 2), ("log_artifact", 3), ("log_batch", 1), ("set_terminated", 2)],
)
def test_a_death_in_the_middle_of_logging_leaves_one_whole_run(
    tracked, mlflow, succeed, monkeypatch, method, calls
):
    job, doomed = succeed(), Tracker(tracked)
    die_after(monkeypatch, doomed.client, method, calls)
    with pytest.raises(Death):
        doomed.catch_up(job.id)
    assert tracked.jobs.get(job.id).tracking == "pending"
    assert not Tracker(tracked).catch_up(job.id), "the dead process's lease has not run out"

    assert Tracker(tracked).catch_up(job.id, force=True)
    (parent,), (child,) = runs_of(mlflow, job.id)
    assert statuses([parent, child]) == {"FINISHED": 2}
    outcome = ProbeOutcome.model_validate_json(tracked.jobs.outcome(job.id))
    assert (outcome.run_id, outcome.results[0].run_id) == (parent.info.run_id, child.info.run_id)
    assert history(mlflow, child.info.run_id, "nmi") == list(enumerate(outcome.results[0].curves.nmi, 1))


def test_two_trackers_log_each_job_once(tracked, mlflow, succeed):
    jobs = [succeed() for _ in range(3)]

    def work(tracker):
        for job in jobs:
            tracker.catch_up(job.id)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [Tracker(tracked), Tracker(tracked)]))
    for job in jobs:
        assert [statuses(runs) for runs in runs_of(mlflow, job.id)] == [{"FINISHED": 1}] * 2


def test_dead_failed_and_cancelled_attempts_each_get_an_ended_run(tracked, mlflow, succeed):
    job = add_job(tracked)
    tracked.leases.lose(claim(tracked, job), "It died.")
    tracked.leases.hand_back(claim(tracked, job))
    tracked.leases.fail(claim(tracked, job), "No such attribute.")
    tracked.jobs.retry(job.id)
    tracked.jobs.cancel(job.id)
    tracked.jobs.retry(job.id)
    succeed(job)
    assert Tracker(tracked).catch_up(job.id)

    runs = {run.data.tags["dimprobe.ending"]: run for run in runs_of(mlflow, job.id)[0]}
    assert {ending: run.info.status for ending, run in runs.items()} == {
        "lost": "KILLED",
        "failed": "FAILED",
        "cancelled": "KILLED",
        "succeeded": "FINISHED",
    }
    assert runs["failed"].data.tags["dimprobe.error"] == "No such attribute."
    assert tracked.jobs.get(job.id).run_id == runs["succeeded"].info.run_id


def test_a_cancelled_study_keeps_what_its_members_found(tracked, mlflow, succeed):
    study, members = add_study(tracked)
    succeed(members[0])
    claim(tracked, members[1])
    assert Tracker(tracked).catch_up(study.id)
    assert [statuses(runs) for runs in runs_of(mlflow, study.id)] == [{"RUNNING": 1}, {"FINISHED": 1}]

    tracked.jobs.cancel(study.id)
    assert Tracker(tracked).catch_up(study.id)
    assert [statuses(runs) for runs in runs_of(mlflow, study.id)] == [
        {"KILLED": 1},
        {"FINISHED": 1, "KILLED": 1},
    ]
    assert {job.tracking for job in [tracked.jobs.get(study.id), *tracked.jobs.members(study.id)]} == {
        "logged"
    }


def test_a_deleted_experiment_does_not_block(tracked, mlflow, succeed):
    tracker, first, second = Tracker(tracked), succeed(), succeed()
    tracker.catch_up(first.id)
    mlflow.delete_experiment(tracked.jobs.get(first.id).experiment_id)
    assert tracker.catch_up(second.id)
    assert (
        mlflow.get_experiment(tracked.jobs.get(second.id).experiment_id).name
        == f"{tracked.config.experiment}-2"
    )


def test_a_job_that_cannot_be_logged_says_why_and_holds_up_no_other(tracked, mlflow, succeed, tmp_path):
    tracker, broken, sound = Tracker(tracked), succeed(), succeed()
    files = tracked.artifacts.folder(tracked.jobs.get(broken.id))
    files.rename(tmp_path / "aside")
    assert [tracker.catch_up(job_id) for job_id in tracked.outbox.due()] == [False, True]
    assert "has no files" in tracked.jobs.get(broken.id).tracking_error
    assert statuses(runs_of(mlflow, broken.id)[0]) == {"FAILED": 1}
    assert tracked.jobs.get(sound.id).tracking == "logged"

    (tmp_path / "aside").rename(files)
    wait_for(lambda: tracker.catch_up(broken.id), "the pause to end")
    assert tracked.jobs.get(broken.id).tracking_error is None
    assert statuses(runs_of(mlflow, broken.id)[0]) == {"FINISHED": 1}


def test_a_studys_member_says_why_it_is_not_logged(tracked, succeed, tmp_path):
    study, (finished, waiting, *_) = add_study(tracked)
    files = tracked.artifacts.folder(tracked.jobs.get(succeed(finished).id))
    files.rename(tmp_path / "aside")
    assert not Tracker(tracked).catch_up(study.id)
    assert "has no files" in tracked.jobs.get(finished.id).tracking_error
    assert tracked.jobs.get(waiting.id).tracking_error is None

    (tmp_path / "aside").rename(files)
    wait_for(lambda: Tracker(tracked).catch_up(study.id), "the pause to end")
    assert tracked.jobs.get(finished.id).tracking_error is None


def test_odd_labels_interventions_and_model_labels_are_logged(tracked, mlflow, succeed, probed):
    plural, singular = probed[0].results[0].per_value.values()
    effect = Effect(change="erase", dimensions="selected", other_value=0.25, standard_error=0.01)
    job = succeed(
        attribute="Number[psor]'",
        per_value={"a+b": plural, "a@b": singular},
        model_labelled=True,
        intervention=Intervention(model_kind="masked", words=40, skipped={}, effects=[effect]),
    )
    assert Tracker(tracked).catch_up(job.id)
    (parent,), (child,) = runs_of(mlflow, job.id)
    assert child.data.tags["attribute"] == "Number[psor]'"
    assert parent.data.tags["model_labelled"] == child.data.tags["model_labelled"] == "true"
    assert child.data.metrics["value/a:2b:b/tokens"] == plural.tokens
    assert child.data.metrics["value/a:40:b/tokens"] == singular.tokens
    assert child.data.metrics["intervention/erase/selected/other_value"] == 0.25


@pytest.mark.parametrize("deleted", ["a member's run", "the study's run", "the experiment"])
def test_a_study_ends_whole_whatever_was_deleted_midway(tracked, mlflow, succeed, deleted):
    study, (first, second) = add_study(tracked, 2)
    tracker = Tracker(tracked)
    assert tracker.catch_up(succeed(first).parent_id)
    (parent,), (child,) = runs_of(mlflow, study.id)
    if deleted == "the experiment":
        mlflow.delete_experiment(parent.info.experiment_id)
    else:
        mlflow.delete_run((child if deleted == "a member's run" else parent).info.run_id)
    succeed(second)
    tracked.jobs.cancel(study.id)
    assert tracker.catch_up(study.id)

    (parent,), children = runs_of(mlflow, study.id)
    stored = [ProbeOutcome.model_validate_json(tracked.jobs.outcome(job.id)) for job in (first, second)]
    assert {child.info.run_id for child in children} == {outcome.results[0].run_id for outcome in stored}
    assert (statuses(children), {outcome.run_id for outcome in stored}) == (
        {"FINISHED": 2},
        {parent.info.run_id},
    )
    folders = [each.path for each in mlflow.list_artifacts(parent.info.run_id, "members")]
    assert folders == ["members/1-sample-model-0", "members/2-sample-model-1"]


def test_a_run_appears_at_the_start_and_a_result_at_its_checkpoint(tracked, mlflow, probed):
    outcome, files = probed
    job, tracker = add_job(tracked, settings=outcome.settings), Tracker(tracked)
    lease = claim(tracked, job)
    assert tracker.catch_up(job.id)
    (parent,), children = runs_of(mlflow, job.id)
    assert (parent.info.status, parent.info.run_id, children) == (
        "RUNNING",
        tracked.jobs.get(job.id).run_id,
        [],
    )

    tracked.artifacts.save(lease, shutil.copytree(files, tracked.scratch / "checkpoint"))
    assert tracker.catch_up(job.id)
    (early,) = runs_of(mlflow, job.id)[1]
    assert (early.info.status, tracked.jobs.get(job.id).tracking) == ("FINISHED", None)

    tracked.leases.succeed(lease, outcome.model_dump_json())
    assert tracker.catch_up(job.id)
    (parent,), (child,) = runs_of(mlflow, job.id)
    assert [child.info.run_id] == [early.info.run_id] == tracked.jobs.get(job.id).result_runs
    assert history(mlflow, child.info.run_id, "nmi") == list(enumerate(outcome.results[0].curves.nmi, 1))
    assert "dimprobe.error" not in parent.data.tags
    for run in (parent, child):
        (used,) = run.inputs.dataset_inputs
        assert (used.dataset.name, used.dataset.digest) == ("tiny", outcome.results[0].data_hash[:8])


def served_ids(backend, job):
    outcome = outcome_with_ids(backend, backend.jobs.get(job.id))
    return [each.run_id for each in (outcome, *outcome.results)]


def test_results_name_the_runs_that_exist_before_any_more_is_logged(tracked, mlflow, probed, monkeypatch):
    outcome, files = probed
    job, tracker = add_job(tracked, settings=outcome.settings), Tracker(tracked)
    lease = claim(tracked, job)
    tracked.artifacts.save(lease, shutil.copytree(files, tracked.scratch / "checkpoint"))
    assert tracker.catch_up(job.id)
    (parent,), (early,) = runs_of(mlflow, job.id)
    later = [outcome.results[0].model_copy(update={"data_hash": digit * 64}) for digit in "12"]
    tracked.leases.succeed(
        lease, outcome.model_copy(update={"results": [*later, *outcome.results]}).model_dump_json()
    )
    assert served_ids(tracked, job) == [parent.info.run_id, None, None, early.info.run_id]

    die_after(monkeypatch, tracker.client, "log_batch", 1)
    with pytest.raises(Death):
        tracker.catch_up(job.id)
    unfilled, children = served_ids(tracked, job), runs_of(mlflow, job.id)[1]
    assert statuses(children) == {"RUNNING": 2, "FINISHED": 1}
    assert set(unfilled[1:]) == {child.info.run_id for child in children}
    assert Tracker(tracked).catch_up(job.id, force=True)
    assert served_ids(tracked, job) == unfilled


def test_a_studys_results_name_the_runs_that_its_members_have(tracked, mlflow, succeed):
    study, members = add_study(tracked, 2)
    assert Tracker(tracked).catch_up(succeed(members[0], job_id=members[0].id).parent_id)
    succeed(members[1], job_id=members[1].id)
    (parent,), (child,) = runs_of(mlflow, study.id)
    # The summary read its members' outcomes before any was logged.
    unlogged = [tracked.outcome(member.id) for member in members]
    unlogged[0] = unlogged[0].model_copy(update={"results": [with_run_id(unlogged[0].results[0], None)]})
    tracked.leases.follow_members()
    summary = study_of(StudySettings(**study.settings), unlogged)
    tracked.leases.succeed(claim(tracked, study), summary.model_dump_json())
    assert served_ids(tracked, study) == [parent.info.run_id, child.info.run_id, None]


def test_a_child_whose_logging_was_cut_off_ends_with_its_job(tracked, mlflow, probed, monkeypatch):
    job, doomed = add_job(tracked), Tracker(tracked)
    tracked.artifacts.save(claim(tracked, job), shutil.copytree(probed[1], tracked.scratch / "checkpoint"))
    die_after(monkeypatch, doomed.client, "create_run", 2)
    with pytest.raises(Death):
        doomed.catch_up(job.id)
    tracked.jobs.cancel(job.id)
    assert Tracker(tracked).catch_up(job.id, force=True)
    assert [statuses(runs) for runs in runs_of(mlflow, job.id)] == [{"KILLED": 1}] * 2


@pytest.mark.parametrize(
    ("ending", "of_job", "of_result"),
    [
        ("succeed", "[Report]", "[Report]"),
        (
            "cancel",
            "The job was cancelled.",
            "The job was cancelled. It saved this result first, but wrote no report.",
        ),
        ("fail", "The job failed. No &#42;bold&#42;.", "The job failed. It saved"),
    ],
)
def test_each_run_says_what_became_of_its_job(tracked, mlflow, probed, ending, of_job, of_result):
    def descriptions():
        assert Tracker(tracked).catch_up(job.id)
        notes = [run.data.tags["mlflow.note.content"] for (run,) in runs_of(mlflow, job.id)]
        assert notes[1].startswith("**One dimension, number 5 of layer 0, gives NMI")
        return [re.sub(r"^\*\*One dimension.*\n\n", "", note) for note in notes]

    job = add_job(tracked, settings=probed[0].settings)
    lease = claim(tracked, job)
    tracked.artifacts.save(lease, shutil.copytree(probed[1], tracked.scratch / "checkpoint"))
    assert descriptions() == ["The job is running, and has no report yet."] * 2
    {
        "succeed": lambda: tracked.leases.succeed(lease, probed[0].model_dump_json()),
        "cancel": lambda: tracked.jobs.cancel(job.id),
        "fail": lambda: tracked.leases.fail(lease, "No *bold*."),
    }[ending]()
    job_says, result_says = descriptions()
    assert (job_says[: len(of_job)], result_says[: len(of_result)]) == (of_job, of_result)


def test_a_job_that_fails_ends_the_run_that_it_had(tracked, mlflow, succeed):
    job, tracker = add_job(tracked), Tracker(tracked)
    lease = claim(tracked, job)
    tracker.catch_up(job.id)
    tracked.leases.fail(lease, "It broke.")
    tracker.catch_up(job.id)
    assert statuses(runs_of(mlflow, job.id)[0]) == {"FAILED": 1}
    tracker.catch_up(succeed(tracked.jobs.retry(job.id)).id)
    assert statuses(runs_of(mlflow, job.id)[0]) == {"FAILED": 1, "FINISHED": 1}


def test_members_are_told_apart_by_name_and_listed_in_order(tracked, mlflow, succeed):
    models = [
        {"model": "bert", "name": "first piece", "pooling": "first"},
        {"model": "bert", "name": "last", "pooling": "last"},
    ]
    study = add_job(
        tracked, "study", StudySettings(datasets=["sample"], models=models, estimators=["blend", "map"])
    )
    for member in tracked.jobs.members(study.id):
        succeed(member)
    assert Tracker(tracked).catch_up(study.id)
    (parent,), children = runs_of(mlflow, study.id)
    assert ("estimator" in parent.data.params, parent.data.params["estimators"]) == (
        False,
        '["blend", "map"]',
    )
    names = [child.info.run_name.split(" · ")[2] for child in reversed(children)]
    assert names == ["first piece, blend", "last, blend", "first piece, map", "last, map"]
