"""A study through the API, on Redis and two workers."""

from tasks.tracking.runs import prepare_store
from tests.support.jobs import runs_of, statuses
from tests.support.servers import Redis, wait_for
from tests.support.stack import TELLING_DIMENSION, Stack, tiny_study


def test_a_study_outlasts_a_killed_worker_a_restart_and_a_failed_member(tmp_path):
    with Redis(tmp_path) as redis, Stack(tmp_path / "größere Studie", DIMPROBE_BROKER_URL=redis.url) as stack:
        doomed, survivor = stack.add_worker(), stack.add_worker(own_home=True)
        doomed.runner().suspend()
        stack.api.start()
        request = tiny_study(stack.data, ["a", "b", "c", "d"])
        hidden = (stack.data / "d.npy").rename(stack.data / "hidden")
        study = stack.submit(request, "/studies")

        def members():
            found = stack.call("GET", "/probes", params={"parent_id": study}).json()["items"]
            # A link is signed anew each time.
            return {member["dataset"][-1]: member | {"report_url": None} for member in found}

        (held,) = wait_for(
            lambda: [name for name, each in members().items() if doomed.ran(each)], "a held member"
        )
        stack.wait(study, state="running", stage="members", progress={"done": 3, "total": 4})
        doomed.kill()
        stack.api.kill()
        stack.api.start()

        status = stack.wait(study, state="succeeded", tracking="logged")
        assert status["members"] == {"succeeded": 3, "failed": 1}
        before = members()
        assert (before[held]["attempts"], survivor.ran(before[held])) == (2, True)
        (failed,) = stack.call("GET", f"/studies/{study}/results").json()["summary"]["failed"]
        assert failed["dataset"] == "d"
        assert "d.npy" in failed["reason"]

        hidden.rename(stack.data / "d.npy")
        stack.call("POST", f"/studies/{study}/retry")
        status = stack.wait(study, state="succeeded", tracking="logged")
        assert [name for name, member in members().items() if member != before[name]] == ["d"]

        outcome = stack.call("GET", f"/studies/{study}/results").json()
        assert [(result["dataset_name"], result["dimensions"][0]) for result in outcome["results"]] == [
            (name, TELLING_DIMENSION) for name in "abcd"
        ]
        assert "planted" in stack.call("GET", f"/studies/{study}/artifacts/report.html").text
        mlflow = prepare_store(stack.config)
        (parent,), children = runs_of(mlflow, study)
        assert (parent.info.status, parent.info.run_id) == ("FINISHED", outcome["run_id"])
        assert statuses(children) == {"FINISHED": 4, "FAILED": 1, "KILLED": 1}
        assert {result["run_id"] for result in outcome["results"]} == {
            child.info.run_id for child in children if child.info.status == "FINISHED"
        }
        assert len(mlflow.search_runs([status["experiment_id"]])) == 1 + len(children)
        assert "report.html" in [artifact.path for artifact in mlflow.list_artifacts(outcome["run_id"])]
        assert len(mlflow.list_artifacts(outcome["run_id"], "members")) == 4
